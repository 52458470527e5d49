"""What the page says without its script."""

import base64
import hashlib
import json
import math
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

from ucan_dist import Config
from ucan_dist.index.shard import Shard
from ucan_dist.records import (
    BetweenSources,
    DomainReport,
    DomainSearch,
    Figures,
    Gain,
    QueryTest,
    Report,
    RowCounts,
    SpaceChange,
)
from ucan_dist.report.facts import Facts
from ucan_dist.report.page import draw_page
from ucan_dist.report.short_names import short_names
from ucan_dist.report.text import render

NO_LABELS = "There are no labels to check retrieval with. Keep a column, such as a category."


class Read(HTMLParser):
    """The text of each part that has an id, and every element's name and attributes."""

    def __init__(self, facts):
        super().__init__()
        self.text, self.elements, self.part = {}, [], None
        self.feed(draw_page(facts).decode())
        self.text = {part: " ".join(text.split()) for part, text in self.text.items()}

    def handle_starttag(self, name, attributes):
        self.elements.append((name, [key for key, _ in attributes]))
        self.part = dict(attributes).get("id", None if name == "script" else self.part)

    def handle_data(self, data):
        for part in (self.part, "verdict") if self.part in ("against-raw", "against-last") else (self.part,):
            self.text[part] = self.text.get(part, "") + data


def source(verdict="verified", reason="It works.", rows=100, precision=0.5):
    after = Figures(precision=precision, chance=0.1)
    return DomainReport(
        rows=rows,
        test_rows=500,
        verdict=verdict,
        reason=reason,
        start="centre",
        before=Figures(precision=0.1),
        after=after,
    )


def gain(aligned, raw=0.3, measure="precision", **more):
    error = None if raw is None else 0.02
    return Gain(measure=measure, aligned=aligned, raw=raw, error=error, chance=0.1, queries=200, **more)


def gained(aligned, verdict="verified", **more):
    return source(verdict).model_copy(update={"gain": gain(aligned, **more)})


def searches(*aligned):
    return [DomainSearch(source=f"s{n}", searched="b", gain=gain(figure)) for n, figure in enumerate(aligned)]


def facts(sources, earlier=None, settings=(), **more):
    domains = {"home": DomainReport(rows=900, verdict="target", reason="", start=""), **sources}
    rows, rejected = sum(domain.rows for domain in domains.values()), sum(more.get("rejected", {}).values())
    values = {"release": "R", "aligned": "aligned", "target": "home", "dimension": 8, "ranking": "cosine"}
    values |= {"rejected": {}, "seconds": {"scan": 0.0}, "traffic": {}, **more}
    report = Report(rows=RowCounts(read=rows + rejected, indexed=rows, rejected=rejected), domains=domains, **values)
    shards = {
        name: [Shard(name="s", rows=domain.rows, factory=f"IVF{domain.rows},SQ8", effort=1, recall=1 - 1 / domain.rows)]
        for name, domain in domains.items()
    }
    config = Config(**{"input": "in", "output": "out", **dict(settings)})
    return Facts(report, config.model_dump(mode="json"), shards, earlier=earlier)


def test_it_opens_with_the_worst_domains_why_and_what_to_do():
    sources = {f"town{number}": source("unverified", NO_LABELS) for number in range(298)}
    sources |= {"fine": source(), "broken": source("failed", "Retrieval is at chance. Check the labels.")}
    words = Read(facts(sources)).text["verdict"]
    order = ["1 of 300 source domains failed", "broken", "at chance.", "Check the labels.", "town0", "290 more", "Keep"]
    assert [words.index(phrase) for phrase in order] == sorted(words.index(phrase) for phrase in order)
    assert "fine" not in words
    assert len(words) < 1_000


@pytest.mark.parametrize(
    ("sources", "more", "expected"),
    [
        ({"a": source(), "b": source(precision=0.2)}, {}, ["2 of 2 source domains verified", "The weakest is b"]),
        ({"a": source("unverified", NO_LABELS)}, {}, ["1 of 1 source domain could not be verified"]),
        ({"a": source()}, {"held_back": ["Rows are gone."]}, ["Held back", "Rows are gone.", "--use R"]),
        ({}, {}, ["Only the target"]),
    ],
)
def test_the_headline_follows_the_verdicts(sources, more, expected):
    words = Read(facts(sources, **more)).text["verdict"]
    assert [phrase for phrase in expected if phrase not in words] == []


BETTER = {"a": gained(0.5, within=0.7), "b": gained(0.7, within=0.9)}
WORSE_QUERIES = QueryTest(gain=gain(0.2, measure="recall"), searches=[], notes=['The input lacks "x".'])


@pytest.mark.parametrize(
    ("sources", "more", "expected"),
    [
        (BETTER, {}, ["is better than", "0.300 to 0.600", "+0.272 to +0.328", "gives 0.100", "domain 0.800", "both"]),
        (
            BETTER | {"c": gained(0.31), "d": gained(0.2, "failed"), "e": source("unverified", precision=None)},
            {},
            ["better in 2 of 5 source domains. Worse: d. No clear change: c. Not compared: e."],
        ),
        ({"a": gained(0.31)}, {}, ["is not clearly better or worse than with the raw vectors"]),
        ({"a": gained(0.5, raw=None, measure="recall")}, {}, ["no raw figure", "10 nearest hits is 0.500"]),
        ({"a": source("unverified", precision=None)}, {}, ["could not be tested"]),
        (BETTER, {"queries": WORSE_QUERIES}, ["On your own 200 queries, search is worse", 'lacks "x"']),
        (
            BETTER,
            {"between_sources": BetweenSources(gain=gain(0.4), searches=searches(0.2, 0.6), possible=90)},
            ["between source domains is better", "Worse: s0 into b.", "2 of the 90 possible"],
        ),
    ],
)
def test_page_and_text_say_whether_search_is_better_by_how_much_and_where_not(sources, more, expected):
    release = facts(sources, **more)
    text = Read(release).text
    page = text["against-raw"] + text.get("search", "")
    for words in (page, " ".join(render(release.report).split())):
        assert [phrase for phrase in expected if phrase not in words] == []
    assert ("Worse:" in page) == ("Worse:" in text["against-raw"])


def test_verified_domains_make_no_headline_when_the_users_own_queries_got_worse():
    assert "Search is worse than with the raw vectors" in draw_page(facts(BETTER, queries=WORSE_QUERIES)).decode()


def test_the_first_screen_stays_short_with_hundreds_of_gains():
    sources = {f"town{number}": gained(0.3 + number / 1000) for number in range(300)}
    text = Read(facts(sources)).text
    assert len(text["verdict"]) < 1_000
    assert "worst 12 of 300" in text["search"]


def test_the_change_names_domains_verdicts_and_settings():
    old = facts({"same": source(), "worse": source(), "gone": source(), "grown": source()}, release="OLD")
    now = {"same": source(), "grown": source(rows=150), "worse": source("failed", precision=0.1), "new": source()}
    words = Read(facts(now, old, {"align": {"alpha": {"low": 1, "high": 9}}})).text["change"]
    for phrase in ("Against OLD", "1,300 1,350 +50", "New domains: new.", "gone: gone.", "0.50 → 0.10", "align.alpha"):
        assert phrase in words
    assert words.index("worse") < words.index("grown")
    assert "same" not in words
    assert "The settings are the same" in Read(facts(now, old)).text["change"]


def scored(**after):
    figures = Figures(**{"precision": 0.5, "transfer": 0.8, "linear_auc": 0.55, "nonlinear_auc": 0.6} | after)
    return source().model_copy(update={"after": figures})


def asked(aligned):
    return {"queries": QueryTest(gain=gain(aligned, measure="recall"), searches=[])}


@pytest.mark.parametrize(
    ("now", "more", "expected"),
    [
        (scored(precision=0.7, nonlinear_auc=0.5), asked(0.9), "Nothing got worse since the last release."),
        (scored(precision=0.47), {}, "Nothing got clearly worse since the last release. 2 figures moved the wrong way"),
        (scored(precision=0.3), {}, "1 domain got worse since the last release. Precision fell from 0.50 to 0.30 in a"),
        (scored(precision=None), {}, "Precision fell from 0.50 to no measurable figure in a."),
        (scored(transfer=0.6), {}, "Label transfer fell from 0.80 to 0.60 in a."),
        (scored(linear_auc=0.8), {}, "The linear probe's AUC rose from 0.55 to 0.80 in a."),
        (scored(nonlinear_auc=0.9), {}, "The non-linear probe's AUC rose from 0.60 to 0.90 in a."),
        (scored().model_copy(update={"rows": 90}), {}, "The number of rows fell from 100 to 90 in a."),
        (scored().model_copy(update={"verdict": "unverified"}), {}, "The verdict fell from verified to unverified"),
        (scored(), asked(0.5), "as a whole got worse since the last release. Recall on your own queries fell from"),
        (scored(), {"rejected": {"no vector": 100}}, "The share of rejected rows rose from 0.0% to 8.3% overall."),
    ],
)
def test_page_and_text_say_what_got_worse(now, more, expected):
    release = facts({"a": now, "b": scored()}, facts({"a": scored(), "b": scored()}, **asked(0.8)), **more)
    stored = release.report.model_copy(update={"comparison": release.comparison})
    assert expected in " ".join(render(stored).split())
    for earlier in (release.earlier, None):  # The answer outlives the release that it speaks of.
        text = Read(replace(release, report=stored, earlier=earlier)).text
        assert expected in text["against-last"]
        assert ("with losses" in text["verdict"]) == ("Nothing got" not in expected)


def test_a_renamed_domain_is_no_loss():
    change = SpaceChange(since="R", kept=True, renamed={"new name": "old name"})
    text = Read(facts({"new name": scored()}, facts({"old name": scored()}), space_change=change)).text
    assert "Nothing got worse" in text["against-last"]
    assert "gone" not in text["change"]


def test_sampling_error_in_300_domains_is_no_clear_loss_but_a_small_fall_in_all_of_them_is():
    rng = np.random.default_rng(0)
    old, new, lower = (
        facts({f"town{number}": scored(precision=rng.binomial(500, mean) / 500) for number in range(300)})
        for mean in (0.5, 0.5, 0.48)
    )
    assert "Nothing got clearly worse" in Read(replace(new, earlier=old)).text["against-last"]
    assert "from 0.50 to 0.48 overall" in Read(replace(lower, earlier=old)).text["against-last"]


def test_no_loss_is_cut_from_the_list_or_looks_like_a_gain():
    old = facts({f"town{number}": scored() for number in range(60)})
    now = {f"town{number}": scored(precision=0.3 if number % 2 else 0.9) for number in range(60)}
    text = Read(facts(now, old)).text
    worse, others = text["change"].split("30 domains with gains")
    assert (worse.count("0.50 → 0.30 worse"), others.count("0.50 → 0.90 better")) == (30, 30)
    assert len(text["against-last"]) < 300


def test_long_names_are_shortened_to_where_they_differ():
    names = [f"stores/united states/{state}/number {number}" for state in ("ohio", "oregon") for number in (1, 12)]
    short = short_names([*names, "x" * 21, "a short name"])
    assert [short[name] for name in names[:3]] == ["sto…s/ohio…r 1", "sto…s/ohio…r 12", "sto…s/oreg…r 1"]
    assert (short["x" * 21], "a short name" in short) == ("x" * 21, False)


def test_an_infinite_alpha_is_no_change_once_it_has_been_stored():
    settings = Config(input="in", output="out", align={"alpha": [6, "inf"]}).as_json()
    stored = json.loads(json.dumps(settings, allow_nan=False))
    assert Config(**stored).align.alpha == (6, math.inf)
    now = replace(facts({"a": source()}, settings=settings), earlier=facts({"a": source()}, settings=stored))
    assert "The settings are the same." in draw_page(now).decode()


def test_recall_is_summed_up_by_kind_of_index():
    words = Read(facts({"a": source(rows=50), "b": source(rows=20)})).text["index"]
    assert "IVF,SQ8 3 970 0.997 0.950 b" in words


def test_users_text_adds_no_element_or_attribute():
    def read(text):
        sources = {text: source("failed", f"{text}. {text}").model_copy(update={"gain": gain(0.1)})}
        more = {"rejected": {text: 3}, "rejected_examples": {text: text}, "held_back": [text], "target": text}
        more["queries"] = WORSE_QUERIES.model_copy(update={"notes": [text]})
        return Read(facts(sources, facts({text: source(), f"{text}2": source()}), {"keep": [text]}, **more))

    text = "</script><!--<script>\" onclick='x' $style ${data}&lt;<img src=x>"
    hostile = read(text)
    assert hostile.elements == read("plain").elements
    assert all(text in hostile.text[part] for part in ("verdict", "search", "index", "rejected", "change"))
    assert json.loads(hostile.text["data"])["domains"][1]["name"] == text


def test_no_uri_reaches_the_page():
    uri = "s3://key:hunter/2@bucket/in?token=hunter3"
    more = {"reused": uri, "aligned": uri}
    settings = {"input": uri, "output": uri, "align": {"reuse": f"zip://a::{uri}"}}
    earlier = facts({"a": source()}, settings={"input": "https://me:hunter5@host/a.parquet"})
    page = draw_page(facts({"a": source()}, earlier, settings, **more)).decode()
    assert "align.reuse" in page
    assert "hunter" not in page


def test_control_characters_in_users_text_are_written_as_escapes():
    name = "a\x1b\N{RIGHT-TO-LEFT OVERRIDE}b"
    page = Read(facts({name: source("failed", f"{name}. {name}")}, rejected={name: 1}, target=name))
    for part in ("verdict", "index", "rejected"):
        assert r"a\x1b\u202eb" in page.text[part]
        assert page.text[part].isprintable()


def test_the_policy_has_the_hashes_of_the_pages_own_script_and_style():
    page = draw_page(facts({"a": source()})).decode()
    for element in ("script", "style"):
        content = re.search(rf'<{element}(?: type="module")?>(.*?)</{element}>', page, re.DOTALL)[1]
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        assert f"{element}-src 'sha256-{digest}'" in page


def test_a_release_whose_rows_were_all_forgotten_is_still_reported():
    release = facts({"a": source()})
    rows = RowCounts(read=1_000, indexed=0, rejected=0, forgotten=1_000)
    report = release.report.model_copy(update={"domains": {}, "rows": rows})
    assert "Left out 1,000 rows" in render(report)
    assert "leaves out 1,000 rows" in Read(replace(release, report=report, shards={})).text["rejected"]
