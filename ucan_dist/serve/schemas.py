"""The JSON bodies of requests and responses, and the limits on them. Fields are named as in the Python calls.

The docstrings and descriptions here also appear on the service's OpenAPI page. The models of query responses only
describe them there: `handlers.py` writes that JSON directly, without an object for each hit.
"""

import math
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError, model_validator

from ucan_dist.config import MAX_DOMAINS, MAX_EXCLUDED, MAX_HISTORY, MAX_TASTE
from ucan_dist.errors import InputError, shortened, unknown
from ucan_dist.index.filters import RANGES
from ucan_dist.records import Verdict

# These limits bound the time and memory that one request can take. They are far above what a usual query needs.
MAX_BODY_BYTES = 8 * 2**20
MAX_BATCH = 1_000
"""The most queries or vectors in one request."""
MAX_K = 10_000
MAX_HITS = 100_000
"""The most hits in one response (queries times k), and the most ids in all its histories or exclusions."""
MAX_NAME_CHARACTERS = 4_096
"""The longest id, domain name or column name."""
MAX_FILTER_VALUES = 10_000
"""The most values for one column in `where`."""

T = TypeVar("T")


def _parse_name(value: Any) -> str:
    """Return an id or a name as text. A JSON integer is accepted too, since many ids are numbers."""
    if type(value) in (str, int):
        text = str(value)
        if 0 < len(text) <= MAX_NAME_CHARACTERS:
            return text
    raise ValueError(f"Input should be a whole number, or text of 1 to {MAX_NAME_CHARACTERS:,} characters")


def _parse_filter(wanted: Any) -> Any:
    """Check the shape of one column's filter. The release checks the operators, and the values' types."""
    for value_or_list in wanted.values() if isinstance(wanted, dict) else [wanted]:
        values = value_or_list if isinstance(value_or_list, list) else [value_or_list]
        if len(values) > MAX_FILTER_VALUES or any(isinstance(value, list | dict) for value in values):
            raise ValueError(f"Input should be a value, or a list of at most {MAX_FILTER_VALUES:,} values")
        if any(isinstance(value, float) and not math.isfinite(value) for value in values):
            raise ValueError("Input should be a finite number")
    if isinstance(wanted, dict) and any(isinstance(wanted.get(operator), list) for operator in RANGES):
        raise ValueError("A bound should be one value")
    return wanted


def _parse_names(names: Any, limit: int) -> tuple[str, ...]:
    if not isinstance(names, list) or len(names) > limit:
        raise ValueError(f"Input should be a list of at most {limit:,} names")
    return tuple(map(_parse_name, names))


def _parse_within(within: Any) -> str | frozenset[str]:
    """Return one domain as text, and several as a set, which is how a batch in Python takes them."""
    return frozenset(_parse_names(within, MAX_DOMAINS)) if isinstance(within, list) else _parse_name(within)


def _parse_batch_exclude(exclude: Any) -> tuple[Any, ...]:
    """Return one list of ids for all the queries, or a list for each."""
    if not isinstance(exclude, list) or not any(isinstance(entry, list) for entry in exclude):
        return _parse_names(exclude, MAX_EXCLUDED)
    lists = tuple(_parse_names(entry, MAX_EXCLUDED) for entry in exclude[: MAX_BATCH + 1])
    if len(lists) > MAX_BATCH or sum(map(len, lists)) > MAX_HITS:
        raise ValueError(f"Input should have at most {MAX_BATCH:,} lists, and {MAX_HITS:,} ids in all")
    return lists


def _parse_taste(value: Any) -> float:
    """Return `taste` as a float. Standard JSON has no infinity, so the text "inf" stands for it."""
    if value in ("inf", math.inf) or (type(value) in (int, float) and 0 <= value <= MAX_TASTE):
        return float(value)
    raise ValueError(f'Input should be a number from 0 to {MAX_TASTE:,}, or "inf"')


Scalar = str | int | float | bool | None
Name = Annotated[str, PlainValidator(_parse_name, json_schema_input_type=str | int)]
Values = Scalar | list[Scalar]
Operator = Literal["=", "!=", "<", "<=", ">", ">="]
FilterValues = Annotated[Any, PlainValidator(_parse_filter, json_schema_input_type=Values | dict[Operator, Values])]
Domains = Annotated[Any, PlainValidator(_parse_within, json_schema_input_type=Name | list[Name])]
Exclude = Annotated[
    Annotated[list[Name], Field(max_length=MAX_EXCLUDED, fail_fast=True)] | None,
    Field(description="Ids that are not to be hits."),
]
BatchExclude = Annotated[
    Annotated[Any, PlainValidator(_parse_batch_exclude, json_schema_input_type=list[Name] | list[list[Name]])] | None,
    Field(description="Ids that are not to be hits: one list for all the queries, or a list for each."),
]
Fields = Annotated[
    Annotated[list[Name], Field(max_length=MAX_BATCH, fail_fast=True)] | None,
    Field(description="Stored columns whose values are to be returned with each row."),
]
Taste = Annotated[float, PlainValidator(_parse_taste, json_schema_input_type=float | Literal["inf"])]
# `fail_fast` stops at a list's first bad item, so that a large body cannot produce a million errors.
Numbers = Annotated[list[float], Field(fail_fast=True)]
History = Annotated[list[Name], Field(min_length=1, max_length=MAX_HISTORY, fail_fast=True)]
Batch = Annotated[list[T], Field(min_length=1, max_length=MAX_BATCH, fail_fast=True)]
VectorRelease = Annotated[
    Name | None,
    Field(
        description="A release whose input came from the same embedding model as the raw vectors. Its maps are applied "
        "to them. By default it is the release that answers. One in another space gives status 409."
    ),
]


class Schema(BaseModel):
    """A model whose name in the OpenAPI document, and so in generated clients, is set by `openapi_name`."""

    def __init_subclass__(cls, openapi_name: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if openapi_name:
            cls.__name__ = cls.__qualname__ = openapi_name


class StrictBody(Schema):
    """The base of all requests. Unknown fields are refused, and no value is converted from another type."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, data: bytes) -> Self:
        """Parse a body as JSON, or raise an `InputError` that names one thing that is wrong with it.

        The Content-Type is ignored, because `curl -d` labels its JSON as a form.
        """
        try:
            return cls.model_validate_json(data)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
        # A misspelt field is also a missing one, and naming the misspelling helps more.
        problem = next((problem for problem in problems if problem["type"] == "extra_forbidden"), problems[0])
        field = ".".join(map(str, problem["loc"]))
        if problem["type"] == "extra_forbidden":
            raise unknown("field", field, cls.model_fields)
        raise InputError(f"{shortened(field) or 'The body'}: {problem['msg'].removeprefix('Value error, ')}.")


class RequestBody(StrictBody):
    """The base of all requests that one release answers."""

    release: Name | None = Field(
        None, description="Answer from this release, even if another has become current. If it is gone, status 409."
    )
    expect_release: Name | None = Field(None, description="Give status 409 unless this is the release that answers.")
    expect_space: Name | None = Field(None, description="Give status 409 unless the answer is in this space.")


class QueryOptions(RequestBody):
    """The fields that searches and recommendations share."""

    within: Domains | None = Field(None, description="The domain to search in, or a list of several. By default, all.")
    k: int = Field(10, ge=1, le=MAX_K, description="The number of hits for each query.")
    where: dict[Name, FilterValues] | None = Field(
        None,
        description="Filters on the hits. Each column maps to the value it must have, to a list of values, or to "
        'operators with their values, as in {">=": 10, "<": 20}.',
    )
    fields: Fields = None
    domain: Name | None = Field(
        None, description="The domain that the query comes from. A vector needs it, as does an id in several domains."
    )

    def _check_total_hits(self, num_queries: int) -> None:
        if num_queries * self.k > MAX_HITS:
            raise ValueError(f"Queries times k may be at most {MAX_HITS:,}. Found {num_queries:,} x {self.k:,}")


class SearchOptions(QueryOptions):
    """The fields that single and batch searches share."""

    vector_release: VectorRelease = None

    def _check_id_or_vector(self, id_field: str, vector_field: str) -> None:
        has_id, has_vector = getattr(self, id_field) is not None, getattr(self, vector_field) is not None
        if has_id == has_vector:
            raise ValueError(f"Give either {id_field} or {vector_field}")
        if has_vector and self.domain is None:
            raise ValueError(f"Give the domain of the {vector_field}")
        if has_id and self.vector_release is not None:
            raise ValueError(f"vector_release goes with {vector_field}, and not with {id_field}")


class SearchRequest(SearchOptions, openapi_name="Search"):
    """A search for the rows that are most similar to one row or to one raw vector."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"id": "m-1042", "within": "chicago", "k": 10}]})

    id: Name | None = Field(None, description="The id of a row of the release.")
    vector: Numbers | None = Field(None, description="A raw vector, in place of an id. The service aligns it.")
    exclude: Exclude = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_id_or_vector("id", "vector")
        return self


class SearchBatchRequest(SearchOptions, openapi_name="SearchBatch"):
    """Many searches with the same options, by `ids` or by raw `vectors`."""

    ids: Batch[Name] | None = None
    vectors: Batch[Numbers] | None = None
    exclude: BatchExclude = None
    skip_unknown: bool = Field(False, description="Whether an id that is not in the release just gets no hits.")

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_id_or_vector("ids", "vectors")
        self._check_total_hits(len(self.ids or self.vectors or ()))
        return self


class RecommendOptions(QueryOptions):
    """The fields that single and batch recommendations share."""

    k: int = Field(15, ge=1, le=MAX_K, description="The number of hits for each history.")
    taste: Taste | None = Field(
        None, description='How much the history counts against popularity. With "inf", popularity is ignored.'
    )
    skip_unknown: bool = Field(False, description="Whether to ignore ids that are not in the release.")


class RecommendRequest(RecommendOptions, openapi_name="Recommend"):
    """A recommendation for one customer, from the ids of the rows in their history."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"ids": ["m-1042", "m-77"], "within": "chicago"}]})

    ids: History
    weights: Numbers | None = Field(None, description="How much each id counts.")
    exclude: Exclude = None


class RecommendBatchRequest(RecommendOptions, openapi_name="RecommendBatch"):
    """Recommendations for many customers with the same options. `weights` has one list for each history."""

    histories: Batch[History]
    weights: Batch[Numbers] | None = None
    exclude: BatchExclude = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._check_total_hits(len(self.histories))
        total_ids = sum(map(len, self.histories))
        if total_ids > MAX_HITS:
            raise ValueError(f"The histories may have {MAX_HITS:,} ids in all. Found {total_ids:,}")
        return self


class GetRequest(RequestBody, openapi_name="Get"):
    """Rows to fetch by their ids."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"ids": ["m-1042"], "fields": ["category"]}]})

    ids: Batch[Name]
    domain: Name | None = Field(None, description="The rows' domain, which is needed if several domains have an id.")
    fields: Fields = None
    skip_unknown: bool = Field(False, description="Whether to leave out ids that are not in the release.")


class TransformRequest(RequestBody, openapi_name="Transform"):
    """Raw vectors to align."""

    vectors: Batch[Numbers]
    domains: Name | Batch[Name] = Field(description="One domain for all the vectors, or one for each.")
    vector_release: VectorRelease = None


class ResponseHit(Schema, openapi_name="Hit"):
    """A row that a query found. A higher score is a better match."""

    id: str
    domain: str
    score: float
    fields: dict[str, Scalar] = Field({}, description="Present only if the request asked for fields.")


class ResponseRow(Schema, openapi_name="Row"):
    """A row of the release, with its aligned vector."""

    id: str
    domain: str
    vector: list[float]
    fields: dict[str, Scalar] = Field({}, description="Present only if the request asked for fields.")


class FailedDomain(Schema):
    """A warning that the alignment of a domain failed its test."""

    domain: str
    message: str


class QueryResponse(Schema):
    """The fields that every response to a query has."""

    release: str = Field(description="The release that answered.")
    space: str = Field(description="The id of its space. Aligned vectors and scores are comparable within one space.")
    warnings: list[FailedDomain] = Field(
        [], description="Present only if the request comes from, or searches, a domain whose verdict is `failed`."
    )


class HitsResponse(QueryResponse, openapi_name="Hits"):
    """The hits of one query, best first."""

    hits: list[ResponseHit]


class BatchHitsResponse(QueryResponse, openapi_name="BatchHits"):
    """A list of hits for each query, in the order of the queries."""

    hits: list[list[ResponseHit]]
    skipped: list[int] = Field([], description="The positions of the queries that `skip_unknown` skipped, if any.")


class RowsResponse(QueryResponse, openapi_name="Rows"):
    """The rows, in the order of their ids."""

    rows: list[ResponseRow]


class TransformResponse(QueryResponse, openapi_name="Aligned"):
    """The aligned vectors, in the order of the raw ones."""

    vectors: list[list[float]]


class DomainInfo(Schema, openapi_name="Domain"):
    """A domain's number of rows, and the verdict on its alignment with the reason for it."""

    rows: int
    verdict: Verdict
    reason: str


class DomainsResponse(Schema, openapi_name="Domains"):
    """What the release holds: its domains, the target among them, the vectors' length, and the stored columns."""

    domains: dict[str, DomainInfo]
    target: str
    dimension: int = Field(description="The length of the aligned vectors, and of raw ones unless `widths` differs.")
    widths: dict[str, int] = Field(description="The length of a domain's raw vectors, where it is not `dimension`.")
    filters: list[str]
    fields: list[str] = Field(description="The stored columns, which `fields` may name in a query.")
    space: str
    release: str


class ServiceState(Schema, openapi_name="State"):
    """The health of the front that answered."""

    ready: bool = Field(description="Whether a release is open and no holder is down.")
    release: str | None = Field(description="The release that answers queries.")
    space: str | None = Field(None, description="The id of that release's space.")
    refused: str | None = Field(description="The output's current release, if the service could not open it.")
    store_reachable: bool = Field(description="Whether the last check for a new release succeeded.")
    holders_down: int = Field(description="The number of holders of which no copy can answer.")


class ErrorResponse(Schema, openapi_name="Problem"):
    """What was wrong with a request."""

    detail: str
    release: str | None = Field(None, description="The release that would have answered, if the request got that far.")
    space: str | None = Field(None, description="The id of that release's space.")
