"""The arguments of the application. The token is not one of them, since all who see the cluster can read them."""

from pydantic import BaseModel, ConfigDict, Field


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    output: str = Field(min_length=1)
    replicas: int = Field(1, ge=1)
    """Fronts, which take the requests."""
    holders: int = Field(0, ge=0)
    """Parts that the shards are split into, each in a deployment of its own. With 0, every front holds them all."""
    copies: int = Field(1, ge=1)
    """Replicas of each holder."""
    cpus: float = Field(1, ge=0)
    """Reserved for each front and each holder. FAISS uses this many threads, and at least one."""
    holder_gb: float = Field(0, ge=0)
    """Memory reserved for each holder, which keeps Ray from putting more of them on a node than fit."""
    poll_seconds: float = Field(2, gt=0)
    """Between looks at which release is current."""
    max_waiting: int = Field(512, ge=1)
    """Requests that a front takes on at once. Any more get 429."""
    wait: bool = True
    """Whether a front that finds no whole release waits for one, so that Serve goes on showing it as starting."""
    listen: bool = False
    """Whether the fronts listen at Serve's HTTP address themselves, in place of its proxy. For a single machine."""
