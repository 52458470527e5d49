"""A pytest plugin that keeps apart the tests that need Ray and those that do not.

- A test has the `ray` marker if it uses a fixture that starts Ray, or if it is marked by hand. Any other test is
  unable to start Ray, in its own process or in another.
- The tests that use the shared cluster run first. A process then shuts that cluster down, so it cannot disturb the
  tests that start a Ray of their own.
- With pytest-xdist, each process has its own shared cluster and is handed a file's tests together.
"""

import contextlib
import gc

import pytest

pytest.register_assert_rewrite("asked", "pipeline_support", "served")

RAY_FIXTURES = ("cluster", "nodes", "laptop", "embedded_runs")
NO_RAY_FOLDER = "/dev/null/this-test-starts-Ray-but-lacks-the-ray-marker"
"""Ray cannot start without a temporary folder. This one cannot be created, and the error shows its name."""
SHARED_CLUSTER = pytest.StashKey[contextlib.ExitStack]()
"""Closing this shuts the shared cluster down."""


def pytest_configure(config):
    config.addinivalue_line("markers", "ray: the test starts or uses Ray, so `make check` leaves it out")
    config.addinivalue_line("markers", "slow: only `make test-all` runs the test, to keep `make test` short")
    config.stash[SHARED_CLUSTER] = contextlib.ExitStack()


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    for item in items:
        fixture = next((name for name in RAY_FIXTURES if name in item.fixturenames), None)
        if fixture:
            item.add_marker("ray")
        # A file's tests on the shared cluster are a group of their own, so that all of these come before any others.
        group = f"{item.path.stem}-cluster" if fixture == "cluster" else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    yield
    # The tests without Ray come last, since they are short and even out the processes' loads.
    items.sort(key=lambda item: ("cluster" not in item.fixturenames, not item.get_closest_marker("ray")))
    gc.freeze()  # Garbage collections then skip the millions of objects that the imports made.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    if "cluster" not in item.fixturenames:
        item.config.stash[SHARED_CLUSTER].close()
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("ray"):
            patch.setenv("RAY_TMPDIR", NO_RAY_FOLDER)
        return (yield)
