# A full retrain: fits the alignment anew, then maps and indexes every row. docs/settings.md has every setting.
input: s3://acme/merchants/
output: s3://acme/aligned/
columns: {id: id, domain: city, vector: vector, weight: visits}
keep: [category, chain]
filters: [zip]
