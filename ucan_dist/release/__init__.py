"""Releases on storage. A release is the result of one run: maps, aligned vectors, index shards and a report.

`output` is the folder that holds releases and the pointer to the current one, and `manifest` lists a release's files.
A run builds in a `workspace` under a `lease`, and the `gate` decides whether the result is published. `query` searches
a release, and `history`, `repair` and `cleanup` are behind `ucan releases`. Only `ucan forget` changes a finished
release: `tombstone_log` records the rows, `revision` replaces files under a `lock`, and `live` keeps open releases in
step. See docs/releases.md.
"""
