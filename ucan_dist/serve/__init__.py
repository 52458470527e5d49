"""The HTTP service: fronts that answer from the current release, and holders that share out its shards."""
