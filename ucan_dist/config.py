"""Every setting, with its default and its meaning. A section checks its values when it is constructed."""

import codecs
import json
import re
import reprlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from ucan_dist.errors import InputError, shortened, unknown
from ucan_dist.settings_file import read_settings

MAX_DIMENSION = 8_192
"""Most maps grow only linearly with the width, but those of the baselines are dense, and take 270 MB at this one."""
SHARD_ROWS, SHARD_VALUES = 500_000, 512_000_000
"""By default a shard has at most this many rows and this many numbers, which take 2 GB while it is built."""
MAX_DOMAINS = 10_000
"""Every domain has a map and a shard of its own. A column with more values is rarely the one that was meant."""
MAX_EXCLUDED = 10_000
"""The most ids that one query may exclude. Each can make its search one hit deeper."""
MAX_HISTORY = 10_000
"""The most ids in one customer's history. With MAX_K, it bounds the work and the memory of one query."""
MAX_K = 100_000
MAX_LINE_BYTES = 4 << 20
"""A line of the widest vectors takes about 0.2 MB, so a longer one than this is a file without line ends."""
MAX_TASTE = 1_000
"""Beyond this weight on taste, popularity no longer changes a ranking. Infinity says so directly."""

Baseline = Literal["ucan", "dan", "shared", "muse", "umwe", "centre", "qleace"]
StartName = Literal[
    "none", "centre", "transport", "overlap", "clusters", "denoised", "anchored", "self-learned", "searched", "matched"
]
BUILT_IN_SEARCHERS = ("random", "optuna")

T = TypeVar("T")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


Many = Annotated[tuple[T, ...], BeforeValidator(_as_list)]
Uri = Annotated[
    str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value), Field(min_length=1)
]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Size = Annotated[int, Field(ge=8, le=8_192)]


class Section(BaseModel):
    """A group of settings. Unknown names and bad values raise `InputError`."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, ser_json_inf_nan="strings")

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            raise _explain(type(self), error) from None

    # Without this, pydantic would build inner sections through __init__, and their errors would lose their path.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def checked(cls, values: Mapping[str, Any]) -> Self:
        """Return the section with these values, which may hold nested dicts for inner sections."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise _explain(cls, error) from None

    @classmethod
    def read(cls, path: str | Path | None, assignments: Iterable[str] = (), **values: Any) -> Self:
        """Return the settings in a YAML file, overridden by `values` and then by `KEY=VALUE` assignments."""
        return cls.checked(read_settings(path, values, assignments))


def _known_encoding(name: str) -> str:
    try:
        "text".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f'"{name}" is not an encoding that Python knows, as utf-8, cp1252 and utf-16 are') from None
    return codecs.lookup(name).name.removesuffix("-sig")  # a byte-order mark is always dropped


class Reading(Section):
    """What files do not say about themselves. Every command that reads files has these settings."""

    encoding: Annotated[str, AfterValidator(_known_encoding)] = "utf-8"
    """The encoding of text files, by any of Python's names for it."""
    missing_values: Many[str] = ()
    """Further cells that stand for a missing value in delimited text, such as NA."""
    header: Many[str] = ()
    """The names of the columns from left to right, for delimited text that has no header."""
    vector_dtype: Literal["float16", "bfloat16", "float32", "float64", "int8", "uint8"] | None = None
    """The type of the numbers in vectors that are saved as bytes or base64. They are read as little-endian."""
    exclude: Many[str] = ()
    """Patterns such as `*.pt`, for files and folders in the input that are not to be read."""

    def reading(self, **changes: Any) -> "Reading":
        """Return these settings alone, without those that a subclass adds."""
        return Reading(**{name: getattr(self, name) for name in Reading.model_fields} | changes)


class Columns(Section):
    """Which input column holds what. Letter case does not matter."""

    id: str = "id"
    domain: str = "domain"
    vector: str = "vector"
    weight: str | None = None
    """Popularity, or any other count that says how well a row's vector is estimated."""


class VisitColumns(Section):
    """Which column of the visits table holds what. Only the first two must be there."""

    user: str = "user"
    id: str = "id"
    domain: str = "domain"
    """The domain of the visited row. It is needed only if several domains have an id."""
    home: str = "home"
    """The user's own domain. By default, the one with most of their visits."""
    split: str = "split"
    """Visits with the value `test` are held out."""


def _reference_or(*built_in: str) -> Callable[[Any], str]:
    """Return a check that a setting is one of `built_in`, or names Python code. A function becomes its own name."""

    def check(value: Any) -> str:
        text = f"{value.__module__}:{value.__qualname__}" if hasattr(value, "__qualname__") else str(value)
        if text not in built_in and not re.fullmatch(r"\w+(\.\w+)*:\w+(\.\w+)*", text):
            choices = f"{', '.join(built_in)} or " if built_in else ""
            raise ValueError(f'"{shortened(text)}" is not {choices}a top-level name in the form package.module:name')
        return text

    return check


Reference = Annotated[str, BeforeValidator(_reference_or())]


class Range(Section):
    """Values to draw from: evenly on a log scale, or on a plain one if `low` is 0."""

    low: float = Field(ge=0, allow_inf_nan=False)
    high: float = Field(gt=0, allow_inf_nan=False)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError(f"low ({self.low:g}) is above high ({self.high:g})")
        return self


Searched = Annotated[Many[T], Field(min_length=1)] | Range | None
"""One value is fixed, a list or a range is searched, and None is the method's own default."""


class Align(Section):
    """How the maps are fitted."""

    method: Literal["auto", Baseline] = "auto"
    """Method auto is this package's own method: an affine start, then adversarial training. The rest are baselines."""
    target: str | None = None
    """The domain that the others map into. By default the current release's, or else the largest."""
    start: Literal["auto", StartName] = "auto"
    """The affine map that training begins from. By default, each domain gets the one that tests best."""
    max_domain_auc: float | None = Field(default=None, ge=0.5, le=1)
    """A bound on the non-linear probe's AUC, for users who need the domain hidden. It costs retrieval quality."""
    freeze_target: bool = False
    """If true, the target's vectors keep their directions exactly, so that an index of them elsewhere stays valid."""
    label_weight: float | None = Field(default=None, ge=0, le=10)
    """How much weight a source's label directions get. By default validation chooses, and 0 turns weighting off."""
    use_labels: bool = True
    """If false, kept columns only score the result."""
    reuse: Uri | None = None
    """An output or a saved alignment, whose maps are applied without training. Only new domains are trained."""
    space: Literal["keep", "new"] = "keep"
    """Whether a run stays in the space of its output's current release, or begins a new one."""

    alpha: Searched[Annotated[float, Field(ge=0)]] = None
    """The weight of the cosine term, which holds each row near its start. Infinity is the start alone."""
    beta: Searched[Weight] = None
    """The weight of the adversarial term."""
    neighbour_pull: Searched[Weight] = None
    """The weight of the term that keeps each row's nearest neighbours among the raw vectors."""
    pairwise: Searched[Weight] = None
    """The weight of the term that keeps the cosines between rows."""
    label_pull: Searched[Weight] = None
    """The weight of the term that draws a row toward target rows with its label."""
    pair_pull: Searched[Weight] = None
    """The weight of the term that draws a row toward its known partner in the target."""
    noise: Searched[Weight] = None
    """The standard deviation of the noise on the discriminator's input, whose coordinates have a variance near 1."""
    learning_rate: Searched[Annotated[float, Field(gt=0, allow_inf_nan=False)]] = None
    hidden: Searched[Size] = None
    """The width of the two hidden layers of the generator and of the discriminator."""
    batch: Searched[Size] = None
    """The rows of each domain in one training step."""
    steps: int | None = Field(default=None, ge=0)
    """Training steps for a domain's winning setting, those taken during the search included."""
    trials: int = Field(default=16, ge=1, le=1_024)
    """The budget of the search: at most this many settings are tried for each domain."""
    searcher: Annotated[str, BeforeValidator(_reference_or(*BUILT_IN_SEARCHERS))] = "random"
    """What picks the settings from ranges, or from a grid beyond the budget. It may name a searcher of Ray Tune's."""
    scheduler: Literal["halving", "fifo"] = "halving"
    """Successive halving stops poor trials early. With fifo, every trial goes to the end of the search."""
    objective: Reference | None = None
    """A function that is given a trial's scores and returns the number to maximise, in place of the built-in rule."""

    sample_rows: int = Field(default=20_000, ge=100)
    """About how many rows of each domain are used for fitting and scoring."""
    normalise: bool = True
    """If false, `fit` works on the vectors as they are rather than on their directions."""
    precision: Literal["auto", "float32"] = "auto"
    """The number type of training. With auto, it is bfloat16 where the hardware has it."""
    seed: int = Field(default=0, ge=0, lt=2**31)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.start != "auto" and self.method != "auto":
            raise ValueError(f"start {self.start} needs method auto: {self.method} has a start of its own")
        if self.freeze_target and self.method != "auto":
            raise ValueError(f"freeze_target needs method auto: {self.method} decides for itself how to map the target")
        for name in ("max_domain_auc", "label_weight"):
            if getattr(self, name) is not None and self.method != "auto":
                raise ValueError(f"{name} needs method auto: {self.method} would ignore it")
        if self.max_domain_auc is not None and self.steps == 0:
            raise ValueError("max_domain_auc needs training, so steps cannot be 0")
        if not self.normalise and self.method == "auto":
            raise ValueError("method auto works on directions: with normalise false, name a baseline as the method")
        return self


class Index(Section):
    """How the shards are built."""

    recall: float = Field(default=0.95, gt=0, le=1)
    """Recall@10 against exact search that every shard is brought to."""
    shard_rows: int = Field(default=SHARD_ROWS, ge=100)
    """The most rows in one shard, which a worker holds while it builds it. The default is less for very wide rows."""
    exact_rows: int = Field(default=20_000, ge=0)
    """Shards up to this size are searched exactly."""
    factory: str | None = None
    """A FAISS factory string for the larger shards, in place of the automatic choice."""
    ranking: Literal["auto", "cosine", "csls"] = "auto"
    """CSLS penalises hubs, which are rows that lie near many queries. With auto, the fit's validation rows decide."""

    def rows_per_shard(self, dimension: int) -> int:
        """Return the most rows in a shard of vectors this wide."""
        return min(SHARD_ROWS, SHARD_VALUES // dimension) if self.shard_rows == SHARD_ROWS else self.shard_rows


class Limits(Section):
    """When a run stops, or its release is held back."""

    rejected: float = Field(default=0.01, ge=0, le=1)
    """The largest share of rows that may be set aside."""
    rows_lost: float = Field(default=0.2, ge=0, le=1)
    """The largest share of a recent release's rows that may be gone."""
    precision_lost: float = Field(default=0.1, ge=0, le=1)
    """The largest share of a domain's precision above chance that may be lost, beyond sampling error."""
    min_precision: float | None = Field(default=None, ge=0, le=1)
    """A floor on the precision that the report gives for each source domain."""


class Resources(Section):
    """What the run takes from the cluster. None of this changes the result."""

    gpus: int | None = Field(default=None, ge=0)
    """By default, all that the cluster has now. Name a number to make an autoscaling cluster start them."""
    train_workers: int | None = Field(default=None, ge=1)
    """By default, one for each GPU, or else for each CPU."""


class Loggers(Section):
    """Where each trial's losses and scores are sent while the run goes on. None of this changes the result."""

    tensorboard: Uri | None = None
    """A folder or URI for TensorBoard's event files."""
    mlflow: Uri | None = None
    """MLflow's tracking URI: a server, a database such as sqlite:///mlflow.db, or a folder."""
    mlflow_experiment: str = Field(default="ucan-dist", min_length=1)
    callbacks: Many[Reference] = ()
    """Classes or functions that each return a `ray.tune.Callback` when they are called with no arguments."""

    @model_validator(mode="after")
    def _has_no_password(self) -> Self:
        if re.search(r"://[^/]*:[^/]*@", self.mlflow or ""):
            raise ValueError(
                "the mlflow URI has a password, and settings are stored in the release and shown in its report. "
                "Give it in the environment, as MLFLOW_TRACKING_PASSWORD or your database's own variable"
            )
        return self


class Config(Reading):
    """One run, from `input` to a release under `output`."""

    input: Uri | None = None
    """The vectors to align. Only a run that is given a Ray Dataset does without it."""
    output: Uri
    columns: Columns = Columns()
    keep: Many[str] = ()
    """Label columns whose meaning should survive. They may be mostly null."""
    match: Annotated[str, Field(min_length=1)] | None = None
    """A column, such as the id, whose equal values are the same thing in two domains. It may be mostly null."""
    pairs: Uri | None = None
    """A table of source_id, source_domain, target_id and target_domain, whose rows each name the same thing twice."""
    filters: Many[str] = ()
    """Further columns that queries may filter on."""
    display: Many[str] = ()
    """Columns, such as a name, that are stored only to be shown with hits."""
    visits: Uri | None = None
    """A table of who visited what, to which recommendations are fitted."""
    visit_columns: VisitColumns = VisitColumns()
    queries: Uri | None = None
    """A table of queries and their right answers. It tests the result, and never influences the fit."""
    baselines: Many[Baseline] = ()
    """Other methods to score beside the chosen maps."""
    dtype: Literal["float32", "float16"] = "float32"
    """The type in which the aligned vectors are stored."""
    align: Align = Align()
    index: Index = Index()
    limits: Limits = Limits()
    resources: Resources = Resources()
    loggers: Loggers = Loggers()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not self.align.normalise:
            raise ValueError("a release is searched by direction, so align.normalise can be false only in fit()")
        if self.visits and not self.columns.weight:
            raise ValueError("visits fit a blend with popularity, so name its column with --weight or columns.weight")
        if self.limits.min_precision is not None and not self.keep:
            raise ValueError("limits.min_precision is measured on labels, so name a column with --keep or keep")
        not_matchable = {name.casefold() for name in (self.columns.domain, self.columns.vector, "domain", "vector")}
        if self.match and self.match_column != "id" and self.match.casefold() in not_matchable:
            raise ValueError(
                f'match is "{self.match}", which is the domain or the vector. Name a column such as the id'
            )
        roles = {self.columns.id, self.columns.domain, self.columns.vector, "id", "domain", "vector"}
        for name in self.carried:
            if name.casefold() in {role.casefold() for role in roles}:
                raise ValueError(f'"{name}" names the id, domain or vector, so it cannot also be kept or stored')
        return self

    def as_json(self) -> dict[str, Any]:
        """Return the settings as JSON values. Infinity becomes text, since JSON has no such number."""
        return json.loads(self.model_dump_json())

    @property
    def match_column(self) -> str | None:
        """The name that `match` has among the columns that are read, where the id is always called id."""
        is_id = self.match is not None and self.match.casefold() in (self.columns.id.casefold(), "id")
        return "id" if is_id else self.match

    @property
    def carried(self) -> tuple[str, ...]:
        """The columns that go through to the release beside id, domain and vector."""
        return self.filterable + self.display_only

    @property
    def display_only(self) -> tuple[str, ...]:
        """The carried columns that have no other role than to be shown."""
        return tuple(name for name in dict.fromkeys(self.display) if name not in self.filterable)

    @property
    def filterable(self) -> tuple[str, ...]:
        """The carried columns that a query may filter on."""
        weight = () if self.columns.weight is None else (self.columns.weight,)
        match = () if self.match is None or self.match_column == "id" else (self.match,)
        return tuple(dict.fromkeys(self.keep + self.filters + weight + match))


def _setting_names(section: type[Section], prefix: str = "") -> list[str]:
    """Return the dotted name of every setting in a section, inner sections included."""
    names = []
    for name, field in section.model_fields.items():
        names.append(prefix + name)
        if isinstance(field.default, Section):
            names += _setting_names(type(field.default), f"{prefix}{name}.")
    return names


def _explain(section: type[Section], error: ValidationError) -> InputError:
    """Return one clear message for pydantic's list of errors. An unknown name comes first, as the likeliest slip."""
    names = _setting_names(section)
    problem = min(error.errors(), key=lambda entry: (entry["type"] != "extra_forbidden", -len(entry["loc"])))
    path = ".".join(map(str, problem["loc"]))
    name = max((name for name in names if f"{path}.".startswith(f"{name}.")), key=len, default="")
    if problem["type"] == "extra_forbidden" and "Range" not in path:
        return unknown("setting", path, names)
    if problem["type"] == "missing" and name == path:
        return InputError(f"The setting {name} is missing. Give --{name}, or put it in the settings file.")
    if problem["type"] == "value_error":
        return InputError(f"Bad settings{name and ' in ' + name}: {problem['msg'].removeprefix('Value error, ')}.")
    found = reprlib.repr(problem["input"])
    return InputError(f"Bad setting {name}: {problem['msg'].removeprefix('Input ')}. Found {found}.")


BASELINES: tuple[Baseline, ...] = get_args(Baseline)
