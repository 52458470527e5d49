"""The records of how far a run's stages have got, and of what they cost."""

from ucan_dist.records.base import Record


class Traffic(Record):
    """The bytes that a stage's workers moved to and from storage."""

    read: int = 0
    written: int = 0


class StageProgress(Record):
    """How far a running stage has got."""

    stage: str
    seconds: float
    """The time since the stage began."""
    done: int | None = None
    total: int | None = None
    """The stage's tasks, of which `done` have finished. Both are None until the stage has counted them."""
    seconds_left: float | None = None
    """An estimate from the pace so far, if there is one yet."""
