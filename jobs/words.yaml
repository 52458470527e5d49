# Word translation with no dictionary. The input is one word2vec or fastText text file for each language: en.vec, de.vec.
# Rare words have poor vectors, so cut each file to its most frequent ones: tail -n +2 wiki.de.vec | head -n 20000 > de.vec
#   ucan search s3://acme/words-aligned/ house --domain en --within de
input: s3://acme/words/
output: s3://acme/words-aligned/
align:
  target: en
index:
  ranking: csls  # without labels nothing would choose it, and it keeps a few hub words from answering every query
