"""The base class of the records."""

from pydantic import BaseModel, ConfigDict


class Record(BaseModel):
    """The base of the immutable records that are stored as JSON."""

    model_config = ConfigDict(frozen=True, defer_build=True)  # A command uses few of them, and starts sooner.
