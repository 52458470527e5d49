"""`ucan forget`: take rows out of every answer, erase them from an output's releases, and keep them out of later runs.

`api` adds the tombstones, which is all that readers need to hide the rows. `erasure` then goes through the releases,
and has `rows` and `summaries` rewrite the files of each. See docs/forget.md.
"""

from ucan_dist.apps.forget.api import Forgotten, forget, unforget

__all__ = ["Forgotten", "forget", "unforget"]
