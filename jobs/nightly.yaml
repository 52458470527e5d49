# A refresh: applies the alignment that merchants.yaml fitted to the files that have changed. Only a new city is trained.
input: s3://acme/merchants/
output: s3://acme/aligned/
columns: {id: id, domain: city, vector: vector, weight: visits}
keep: [category, chain]
filters: [zip]
align:
  reuse: s3://acme/aligned/
