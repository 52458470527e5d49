"""A stored list of ids: one on each line, or a table in any format with a column `id` and perhaps one `domain`."""

from ucan_dist.config import Columns
from ucan_dist.data.arrays import plain
from ucan_dist.data.columns import FileColumns
from ucan_dist.data.files import InputFile
from ucan_dist.data.formats import open_ids
from ucan_dist.data.labels import as_names
from ucan_dist.data.plain_table import PlainTable
from ucan_dist.data.source import Source
from ucan_dist.errors import InputError
from ucan_dist.storage.retries import retry_transient


class _IdTable(PlainTable):
    @retry_transient
    def open(self, file: InputFile | None = None) -> FileColumns:
        source = Source(self.folder, file or self.files[0], self.settings)
        with source.naming_errors():
            return FileColumns(open_ids(source, Columns(), self.wanted), source, source.uri)


def read_ids(uri: str) -> tuple[list[str], list[str | None]]:
    """Return the ids in a file or folder, and the domain of each or None. Rows without an id are passed over."""
    ids: list[str] = []
    domains: list[str | None] = []
    for batch in _IdTable(uri, ["id"]).read(["id"], ["domain"], advice='Name the column of ids "id".'):
        columns = {name: as_names(plain(batch[name]), f"{name}s in {uri}") for name in batch.column_names}
        has_id = columns["id"].is_valid()
        ids += columns["id"].filter(has_id).to_pylist()
        domains += columns["domain"].filter(has_id).to_pylist() if "domain" in columns else [None] * has_id.true_count
    if not ids:
        raise InputError(f"There is no id in {uri}.")
    return ids, domains
