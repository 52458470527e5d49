"""A start: the closed-form map that a source's fit begins from, and that is often its whole map."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from ucan_dist.align.model import DomainMap
from ucan_dist.evaluate.overlap import Overlap


@dataclass(frozen=True)
class Start:
    """A source's chosen start, and what was learnt about the source while choosing it."""

    name: str
    trial: DomainMap
    """The start fitted without the validation rows, for the hyperparameter search. If nothing is ever scored on
    those rows, it is fitted on them too."""
    final: DomainMap
    """The start fitted on all but the test rows."""
    overlap: Overlap
    """The row weights that it was fitted with, which training uses too."""
    paired: bool = False
    """Whether rows were found to have counterparts in the target, as translations do. Training must not part them."""
    searched_in_vain: bool = False
    """Whether the rotation search ran and found nothing."""
    guarded: bool = False
    """Whether labels cannot show harm from training, which must then pass the label-free test for reshaping."""
    note: str = ""
    """A sentence for the domain's reason, if the start is not the one that the user named."""
    pull: float | None = None
    """How strongly its rotation is pulled toward the identity, if it is the start "anchored"."""
    label_weight: float = 0
    """The weight of its own label directions. With 0 it has only the target's weighting."""
    for_retrieval: "Start | None" = None
    """If this start is meant for hiding the domain, the one that is best for retrieval. It is used without training."""

    @property
    def untrained(self) -> "Start":
        """The start that is the source's whole map if no training is chosen."""
        return self.for_retrieval or self

    def changed(self, change: Callable[[DomainMap], DomainMap]) -> "Start":
        """Return the same start with `change` applied to each of its maps."""
        other = self.for_retrieval and self.for_retrieval.changed(change)
        return replace(self, trial=change(self.trial), final=change(self.final), for_retrieval=other)
