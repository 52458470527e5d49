"""The service's settings. The token is not among them, because anyone who can see the cluster can read them."""

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    """The arguments of `ucan_dist.serve.app:build`. Most are also flags of `ucan serve`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    output: str = Field(min_length=1)
    """The output whose current release is served: a URI, or a path that every node can see."""
    release: str | None = None
    """The name of a release to stay on, whichever is current."""
    replicas: int = Field(1, ge=1)
    """The number of fronts, which take the HTTP requests."""
    holders: int = Field(0, ge=0)
    """The number of parts that the shards are split into, each with a deployment. With 0, each front holds them all."""
    copies: int = Field(1, ge=1)
    """The number of replicas of each holder."""
    cpus: float = Field(1, ge=0)
    """The cores that are reserved for each front and each holder. FAISS uses this many threads, and at least one."""
    holder_gb: float = Field(0, ge=0)
    """The memory that is reserved for each holder, which keeps Ray from putting more of them on a node than fit."""
    poll_seconds: float = Field(2, gt=0)
    """The time between checks for a new release. A shorter one switches sooner, and sends the store more requests."""
    max_waiting: int = Field(512, ge=1)
    """The most requests that a front works on at once. Any more get 429. The default is two full batches."""
    max_pinned: int = Field(2, ge=0)
    """The most releases that a front keeps open for callers who pin them, beside the one in use. Each takes as much
    memory and cache as that one. The default allows for callers that are two switches behind."""
    pin_seconds: float = Field(600, gt=0)
    """How long a pinned release stays open after its last request. The default outlasts the pauses of a batch job."""
    wait: bool = True
    """Whether a front that finds no usable release waits for one. Serve shows it as starting until then."""
    listen: bool = False
    """Whether the fronts listen at Serve's HTTP address themselves, which is several times faster than its proxy.
    Serve must then run no proxy."""
