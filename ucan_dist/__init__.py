"""Remove a nuisance feature, such as city or language, from embeddings, and search across it."""

from ucan_dist.api import fit, load, run
from ucan_dist.config import Config
from ucan_dist.errors import InputError, NotPublished, UcanError

__all__ = ["Config", "InputError", "NotPublished", "UcanError", "fit", "load", "run"]
