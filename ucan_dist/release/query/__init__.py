"""An opened release, and the path from a query to its hits.

`opened.Release` is the public class. It hands each batch to `queries`, with its arguments in a `spec.QuerySpec`. That
finds the vectors of ids with `lookup`, and turns histories into query vectors with `histories` and `blend`. `ranking`
searches the shards for them, leaving out the rows in `exclusions`, and the result is an `answer.Answer`.
"""
