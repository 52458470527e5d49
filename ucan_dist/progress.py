"""Reports the stages of a run or a fit: a line when each ends, and its progress with an estimate while it runs.

The lines go to the `ucan_dist` logger if the caller's logging would show them, and otherwise straight to stderr. No
logger is ever configured here. To keep only the warnings, set that logger's level to `logging.WARNING`.
In a notebook, the stages have one output of their own in place of stderr, which is updated as they go on.
"""

import contextlib
import html
import itertools
import logging
import sys
import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING, Any

from ucan_dist.records import StageProgress, Traffic
from ucan_dist.repeating import repeating
from ucan_dist.storage.traffic import traffic
from ucan_dist.terminal import duration_in_words, printable

if TYPE_CHECKING:
    import rich.live

LOGGER = logging.getLogger("ucan_dist")
FIRST_REPORT_SECONDS = 10.0
"""A stage that ends sooner gets only its closing line, which keeps the log of a small run short."""
MOST_SECONDS_BETWEEN_REPORTS = 60.0
"""The gap between progress lines doubles up to this, so a log is never silent for long and never flooded."""
NOTEBOOK_SECONDS = 0.5
"""The time between updates in a notebook. Each is a message to the browser, and the text counts whole seconds."""


class StageClock:
    """Times one stage, and estimates the time that is left from the pace at which its tasks have finished."""

    def __init__(self, name: str) -> None:
        self.name, self.started = name, time.monotonic()
        self._total: int | None = None
        self._first = self._latest = (0, self.started)
        """The first and the latest count of finished tasks, each with its time."""

    def count(self, done: int, total: int) -> None:
        """Record that `done` of `total` tasks have finished. A lower count or another total begins a new set of tasks.

        The pace is measured from a set's first count, since the time before it includes starting Ray's workers.
        """
        if total != self._total or done < self._latest[0]:
            self._total = total
            self._first = self._latest = (done, time.monotonic())
        elif done > self._latest[0]:
            self._latest = (done, time.monotonic())

    def read(self) -> StageProgress:
        """Return the progress now. There is no estimate before the pace is known, or once the estimate has passed."""
        now, total, (first_done, first_at), (done, latest_at) = time.monotonic(), self._total, self._first, self._latest
        seconds_left = None
        if total and done > first_done:
            # Parallel tasks end in bursts. If the counts so far are all from one burst, their pace is far too quick,
            # so it is not trusted to be more than twice the pace since the stage began.
            seconds_per_task = max((latest_at - first_at) / (done - first_done), (latest_at - self.started) / done / 2)
            expected_end = latest_at + seconds_per_task * (total - done)
            seconds_left = round(expected_end - now, 1) if expected_end > now else None
        return StageProgress(
            stage=self.name,
            seconds=round(now - self.started, 1),
            done=None if total is None else done,
            total=total,
            seconds_left=seconds_left,
        )


class Progress:
    """Reports the stages of a run, and records each stage's time and storage traffic for the report."""

    def __init__(self, shown: bool = True) -> None:
        """Without `shown`, the stages are only timed."""
        self._shown = shown
        self._notebook = _NotebookOutput() if shown and _writes_to_notebook() else None
        self.seconds: dict[str, float] = {}
        """The wall-clock time of each finished stage, by its name."""
        self.traffic: dict[str, Traffic] = {}
        """The bytes that each finished stage read and wrote, by its name."""
        self.summary = ""
        """What the current stage's line will say when it ends. The stage sets this."""
        self._clock = StageClock("starting")

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        """Time the block as a stage and show its progress. Then log a line such as `scan        1.2 s  8,400 rows`.

        A stage that raises gets no such line, and is not recorded.
        """
        self.summary, traffic_before = "", traffic.copy()
        clock = self._clock = StageClock(name)
        with self._showing(clock):
            yield
        seconds = time.monotonic() - clock.started
        self.seconds[name] = round(seconds, 2)
        self.traffic[name] = Traffic(**(traffic - traffic_before))
        line = f"{name:<9}{seconds:6.1f} s  {self.summary}"
        if self._notebook:
            self._notebook.add(line)
        elif self._shown:
            _log(logging.INFO, line, timestamped=True)

    def _showing(self, clock: StageClock) -> contextlib.AbstractContextManager[object]:
        if self._notebook:
            return self._notebook.showing(clock)
        if not self._shown:
            return contextlib.nullcontext()
        return _bar(clock) if _writes_to_terminal() else _progress_lines(clock)

    def count(self, done: int, total: int) -> None:
        """Record that `done` of the stage's `total` tasks have finished. Begin with 0, so that the total is shown."""
        self._clock.count(done, total)

    def read(self) -> StageProgress:
        """Return the progress of the latest stage. Any thread may call this."""
        return self._clock.read()

    def note(self, text: str) -> None:
        """Log one line now. A line that begins with "Warning:" has the level WARNING, and any other has INFO."""
        _log(logging.WARNING if text.startswith("Warning:") else logging.INFO, text)


def describe(progress: StageProgress) -> str:
    """Return a stage's progress in words, such as "running for 40 s, 3 of 12 done, about 2 min left"."""
    phrases = [f"running for {duration_in_words(progress.seconds)}"]
    if progress.total:
        phrases.append(f"{progress.done:,} of {progress.total:,} done")
    if progress.seconds_left is not None:
        phrases.append(f"about {duration_in_words(max(progress.seconds_left, 1))} left")
    return ", ".join(phrases)


class _NotebookOutput:
    """One output of a notebook's cell: the lines of the finished stages, and a bar for the running one."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._handle: Any = None

    @contextlib.contextmanager
    def showing(self, clock: StageClock) -> Iterator[None]:
        """Show the stage's bar for the length of the block."""
        self._draw(clock.read())
        try:
            with repeating(lambda: self._draw(clock.read()), itertools.repeat(NOTEBOOK_SECONDS), "ucan-progress"):
                yield
        finally:
            self._draw()

    def add(self, line: str) -> None:
        """Add the line of a stage that has ended."""
        self._lines.append(printable(line))
        self._draw()

    def _draw(self, running: StageProgress | None = None) -> None:
        text, markup = self._lines.copy(), list(map(html.escape, self._lines))
        if running:
            share = f' value="{running.done}" max="{running.total}"' if running.total else ""
            text.append(f"{running.stage:<9} {describe(running)}")
            markup.append(f"{running.stage:<9} <progress{share}></progress> {describe(running)}")
        forms = {"text/plain": "\n".join(text), "text/html": "<pre>" + "\n".join(markup) + "</pre>"}
        if self._handle:
            self._handle.update(forms, raw=True)
        else:
            self._handle = sys.modules["IPython.display"].display(forms, raw=True, display_id=True)


def _progress_lines(clock: StageClock) -> contextlib.AbstractContextManager[None]:
    """Log the stage's progress at growing intervals."""

    def gaps() -> Iterator[float]:
        gap = FIRST_REPORT_SECONDS
        while True:
            yield gap
            gap = min(2 * gap, MOST_SECONDS_BETWEEN_REPORTS)

    def report() -> None:
        _log(logging.INFO, f"{clock.name:<9} {describe(clock.read())}", timestamped=True)

    return repeating(report, gaps(), "ucan-progress")


def _bar(clock: StageClock) -> "rich.live.Live":
    """Return a bar that erases itself when it stops. While it runs, lines written to stderr appear above it."""
    # rich is imported here so that the commands that draw no bar do not pay for it at start-up.
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table

    def draw() -> Table:
        progress, row = clock.read(), Table.grid(padding=(0, 1))
        bar = ProgressBar(total=progress.total, completed=progress.done or 0, width=12)
        row.add_row(f"{_timestamp()}  {clock.name:<9}", bar, describe(progress))
        return row

    console = Console(file=sys.stderr, soft_wrap=True)
    return Live(get_renderable=draw, console=console, transient=True, redirect_stdout=False)


def _goes_to_logging(level: int) -> bool:
    """Return whether the caller's logging would pass a line of this level to a handler."""
    return LOGGER.isEnabledFor(level) and LOGGER.hasHandlers()


def _goes_to_stderr(level: int) -> bool:
    return not _goes_to_logging(level) and level >= LOGGER.level and level > logging.root.manager.disable


def _writes_to_terminal() -> bool:
    return _goes_to_stderr(logging.INFO) and sys.stderr.isatty()


def _writes_to_notebook() -> bool:
    """Return whether this is the kernel of a notebook. A kernel has imported IPython, so this need not."""
    shell = sys.modules["IPython"].get_ipython() if "IPython.display" in sys.modules else None
    return hasattr(shell, "kernel") and _goes_to_stderr(logging.INFO)


def _timestamp() -> str:
    """Return the local time: short for a terminal, and with the date and the offset from UTC for a log."""
    now = datetime.now().astimezone()
    return f"{now:%H:%M:%S}" if sys.stderr.isatty() else now.isoformat(timespec="seconds")


def _log(level: int, text: str, timestamped: bool = False) -> None:
    """Write one line. The caller's own handlers get no timestamp in the text, since their format has one."""
    if _goes_to_logging(level):
        LOGGER.log(level, "%s", printable(text))
    elif _goes_to_stderr(level):
        sys.stderr.write(f"{_timestamp()}  " * timestamped + f"{printable(text)}\n")
        sys.stderr.flush()


@contextlib.contextmanager
def lines_on_stderr() -> Iterator[None]:
    """Send every line to stderr for the length of the block, even if a library has given the root logger a handler.

    This is for the `ucan` command, which owns its process.
    """
    previous, LOGGER.propagate = LOGGER.propagate, False
    try:
        yield
    finally:
        LOGGER.propagate = previous
