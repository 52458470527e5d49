"""`ucan measure`: how strongly each named feature is embedded in a set of vectors. See docs/measure.md.

`gathering` reads the input once and keeps a bounded `sample` for each feature. `classes` turns the feature's values
into class labels. `strength` then cross-validates a linear probe (`svm`) and a non-linear one (`mlp_probe`) on them.
Both are written once, for NumPy on a small sample and for torch on a large one.
"""

from ucan_dist.apps.measure.api import measure

__all__ = ["measure"]
