"""The HTTP service: a Ray Serve application that answers queries from whichever release is current.

It has two kinds of replica. A *front* takes HTTP requests, and by default holds every shard itself. For a release that
is too large for that, *holders* each keep one part of the shards in memory, and the fronts send searches on to them.

A query passes through these modules in order:

    guard      checks access, reads the body (`uploads`), and enforces the limits on load and time
    routes     picks the endpoint, and parses the body into one of the `schemas`
    pins       chooses its release: the one in use, or one that the caller has pinned
    batching   groups it with similar queries, and hands the group to a thread
    handlers   calls the same `Release` methods as the Python API does, and writes the JSON
    spread     forwards the work on shards to each `holder`, if there are any

Meanwhile `watcher` polls the output for a new release, and `metrics`, `held_back` and `refusal_log` keep what an
operator needs. `front` wires all of this together, `app` describes the deployments to Ray Serve, and `launch` starts
and stops them for `ucan serve`.
"""
