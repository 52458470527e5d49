"""What the manifest records about one index shard."""

from ucan_dist.records import Record


class Shard(Record):
    """One FAISS index over some rows of one domain, and how to search it."""

    name: str
    rows: int
    """The number of rows in the index, including those that are `gone`."""
    factory: str
    """The FAISS factory string of the index, such as "IVF256,SQ8"."""
    effort: int
    """The fixed number of lists, or the breadth of a graph search, that plain queries need. 0 for a full scan."""
    recall: float
    """Recall@10 against exact search, for the kind of query on which it was lowest."""
    tolerance: float = 0.07
    """A widened search doubles its effort until at most this share of its best hits is new; 0 is the full effort.

    The default is for shards that record none. It is about what a measured shard gets for a recall of 0.95.
    """
    usual_score: float | None = None
    """A plain query whose tenth hit scores less lies further from the rows than the measured ones, and looks further.

    Without it, the effort was measured on other domains' rows alone, and every query is widened.
    """
    reach: float | None = None
    """A plain query scans the lists whose centroids score at most this much below its nearest, not `effort` many."""
    gone: list[tuple[int, int]] = []
    """The (start, stop) positions of the rows that have been deleted or replaced since it was built."""

    @property
    def live_rows(self) -> int:
        """The number of rows that a search can return."""
        return self.rows - sum(stop - start for start, stop in self.gone)

    @property
    def index_file(self) -> str:
        """The name of the FAISS file in the release."""
        return f"shards/{self.name}.faiss"

    @property
    def rows_file(self) -> str:
        """The name of the Arrow file in the release that holds the ids and filter columns."""
        return f"shards/{self.name}.arrow"

    @property
    def display_file(self) -> str:
        """The name of the Arrow file with the columns that are stored for display alone, if the release has any."""
        return f"shards/display-{self.name.removeprefix('shard-')}.arrow"
