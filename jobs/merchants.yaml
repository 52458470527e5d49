# ucan run jobs/merchants.yaml        docs/settings.md has every setting.
input: s3://acme/merchants/
output: s3://acme/aligned/
columns: {id: id, domain: city, vector: vector, weight: visits}
keep: [category, chain]
filters: [zip]
