"""Finding the input's files, and what their names and paths say."""

import glob
import re
from dataclasses import dataclass, field, replace
from urllib.parse import unquote

from fsspec.utils import glob_translate

from ucan_dist.errors import InputError, listing
from ucan_dist.store.folder import Folder

FORMATS = {
    **dict.fromkeys(("parquet", "parq", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "tab"), "csv"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("vec", "txt", "emb", "w2v"), "words"),
    "npy": "npy",
}
CODECS = {"gz": "gzip", "bz2": "bz2", "zst": "zstd", "lz4": "lz4"}
HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_PROSE = re.compile(r"(readme|licen[cs]e|notice|changelog)(\..*)?", re.IGNORECASE)


@dataclass(frozen=True)
class InputFile:
    name: str
    """Below the input's folder."""
    size: int
    version: str
    """The store's tag or time of change, which tells a rewritten file from the old one."""
    format: str
    codec: str | None
    stem: str
    partitions: dict[str, str | None] = field(default_factory=dict)
    table: "InputFile | None" = None
    """For an `.npy` file, the table that holds its ids."""
    peers: tuple["InputFile", ...] = ()
    """For `.npy` files that share one table, all of them, in the table's order."""

    @property
    def identity(self) -> list[object]:
        others = [one.identity for one in (self.table, *self.peers) if one]
        return [self.name, self.size, self.version, self.partitions, others]


def find_files(uri: str, output: Folder | None) -> tuple[Folder, list[InputFile], list[str]]:
    """The folder that names are relative to, the readable files, and the names of those that are passed over."""
    whole = Folder.at(uri)
    folder, details = _list(whole)
    ours = (output.path("releases/"), output.path("current/")) if output and output.fs == whole.fs else ()
    files, skipped = [], []
    for name, found in sorted(details.items()):
        marker = any(part[0] == "." or (part[0] == "_" and "=" not in part) for part in name.split("/"))
        if (
            folder.path(name).startswith(ours)
            or not name
            or name.endswith(("/", "_$folder$"))
            or (marker and folder.path(name) != whole.root)
        ):
            continue
        file = _describe(folder, name, found)
        if file is None:
            skipped.append(name)
        elif file.size:
            files.append(file)
    if not files:
        there = f"It holds: {listing(details)}." if details else "There is no such file or folder, or it is empty."
        raise InputError(
            f"Nothing to read at {uri}. {there}" + (f" Readable files end in: {', '.join(FORMATS)}." if details else "")
        )
    return folder, _pair_arrays(files), skipped


def _list(whole: Folder) -> tuple[Folder, dict[str, dict]]:
    try:
        if whole.fs.isfile(whole.root):
            parent, _, name = whole.root.rpartition("/")
            return Folder(whole.fs, parent), {name: whole.fs.info(whole.root)}
        if not glob.has_magic(whole.root) or whole.fs.exists(whole.root):
            return whole, _follow_links(whole)
        parts = whole.root.split("/")
        first = next(place for place, part in enumerate(parts) if glob.has_magic(part))
        folder, pattern = Folder(whole.fs, "/".join(parts[:first])), "/".join(parts[first:])
        matchers = [re.compile(glob_translate(one)) for one in (pattern, f"{pattern}/**")]
        return folder, {
            name: one for name, one in _follow_links(folder).items() if any(m.match(name) for m in matchers)
        }
    except PermissionError as error:
        raise InputError(f"Not allowed to read {whole.uri()}: {error}") from None


def _follow_links(folder: Folder) -> dict[str, dict]:
    """Every file below a folder. A listing gives a link to a folder as if it were a file."""
    files: dict[str, dict] = {}
    for name, details in folder.files().items():
        if details.get("islink") and folder.fs.isdir(folder.path(name)):
            files |= {f"{name}/{below}": one for below, one in _follow_links(folder / name).items()}
        else:
            files[name] = details
    return files


def _describe(folder: Folder, name: str, details: dict) -> InputFile | None:
    base = name.rpartition("/")[2]
    stem, _, suffix = base.rpartition(".")
    codec = CODECS.get(suffix.lower())
    if codec:
        stem, _, suffix = stem.rpartition(".")
    kind = None if _PROSE.fullmatch(base) else FORMATS.get(suffix.lower())
    if kind is None and details["size"] > 8 and folder.read(name, 0, 4) == b"PAR1":  # Hive and Athena give no suffix
        kind, stem, codec = "parquet", base, None
    if kind is None:
        return None
    pairs = (part.partition("=") for part in folder.path(name).split("/")[:-1] if "=" in part)
    partitions = {unquote(key): None if value == HIVE_NULL else unquote(value) for key, _, value in pairs}
    version = next(
        (details[key] for key in ("ETag", "etag", "generation", "mtime", "LastModified") if key in details), ""
    )
    return InputFile(name, details["size"], str(version), kind, codec, stem.removesuffix(".snappy"), partitions)


def _pair_arrays(files: list[InputFile]) -> list[InputFile]:
    """Gives each `.npy` file its table: the one with its name, else with its number, else the only one."""
    arrays = sorted((one for one in files if one.format == "npy"), key=lambda one: _natural(one.name))
    tables = [one for one in files if one.format != "npy"]
    if not arrays:
        return files
    if len(tables) == 1:
        return [replace(array, table=tables[0], peers=tuple(arrays)) for array in arrays]
    for label in (_base_name, lambda one: re.findall(r"\d+", one.name)):
        by_label = {str(label(table)): table for table in tables}
        labels = [str(label(array)) for array in arrays]
        if len(by_label) == len(tables) and len(set(labels)) == len(arrays) and set(labels) <= set(by_label):
            paired = [replace(array, table=by_label.pop(one)) for array, one in zip(arrays, labels, strict=True)]
            return paired + list(by_label.values())
    raise InputError(
        f"Cannot tell which ids go with {listing(one.name for one in arrays)}. Give a folder that has, for each NAME.npy, a "
        f"table of ids such as NAME.csv. Found: {listing(one.name for one in tables)}."
    )


def _base_name(file: InputFile) -> str:
    stem = re.sub(r"[._-](ids?|meta|metadata|labels|vectors|embeddings)$", "", file.stem, flags=re.IGNORECASE)
    return f"{file.name.rpartition('/')[0]}/{stem}"


def _natural(name: str) -> list[str | int]:
    """So that `2.npy` comes before `10.npy`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"(\d+)", name))]
