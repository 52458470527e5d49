"""Renders a release's report as one HTML page that loads no other file and may run no script but its own.

The text and the fixed tables are Jinja2 templates in `templates/`. The plots and the interactive tables are drawn in
the browser by the scripts in `assets/`, from JSON that is embedded in the page.
"""

import base64
import functools
import hashlib
import re
from importlib import resources

import jinja2

from ucan_dist.errors import counted, listing
from ucan_dist.records import PAGE
from ucan_dist.release.output import Output
from ucan_dist.report import back_test
from ucan_dist.report.bound import describe_bound
from ucan_dist.report.change import FIGURES, compare_releases
from ucan_dist.report.facts import Facts, stored_facts
from ucan_dist.report.gain import gain_with_interval, precision_note, search_tests, three_decimals, untested_note
from ucan_dist.report.index_recall import recall_by_index_type
from ucan_dist.report.loss_sentences import summarise_losses
from ucan_dist.report.script_data import script_data
from ucan_dist.report.space import describe_space, movements
from ucan_dist.report.summary import reuse_note, two_decimals
from ucan_dist.report.verdict import summarise_verdicts
from ucan_dist.terminal import printable, size_in_words

MAX_TABLE_ROWS = 12
"""How many rejection reasons or searches the page lists, so that each table can be read at a glance."""

_SCRIPTS = ("elements.js", "tiles.js", "scatter.js", "heatmap.js", "alphas.js", "curves.js", "tables.js", "page.js")
"""These are joined into one module, in this order. The first defines what the others use, and the last runs them."""


def draw_page(facts: Facts) -> bytes:
    """Return the report page as UTF-8 HTML."""
    template = templates().get_template("page.html")
    page = template.render(
        report=facts.report,
        settings=facts.settings,
        plot_data=facts.plot_data,
        plots=facts.domain_plots,
        has_curves=not facts.curves.keys().isdisjoint(facts.report.domains),
        verdicts=summarise_verdicts(facts.report),
        search_tests=search_tests(facts.report),
        losses=summarise_losses(facts.comparison),
        index_types=recall_by_index_type(facts.shards),
        change=compare_releases(facts.earlier, facts) if facts.earlier else None,
        script_data=script_data(facts),
        style=_read_asset("page.css"),
        script="\n".join(map(_read_asset, _SCRIPTS)),
    )
    return page.encode()


def page_of(output: Output, name: str | None) -> bytes:
    """Return the stored page of a release, or draw one if it has none. A `name` of None is the current release."""
    folder, manifest = output.open(name)
    if PAGE in manifest.files:
        return manifest.read(folder, PAGE)
    return draw_page(stored_facts(output, manifest.name))


@functools.cache
def page_colours() -> dict[str, str]:
    """Return the colours of the page's light theme, such as "#0072b2", by their names in page.css."""
    light_theme = _read_asset("page.css").partition("}")[0]
    return dict(re.findall(r"--([\w-]+): (#\w{6})", light_theme))


@functools.cache
def templates() -> jinja2.Environment:
    """Return the environment that renders the templates. It escapes every value that is put into one."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("ucan_dist.report"),
        autoescape=True,
        finalize=_escape_control_characters,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    # Jinja's default would sort the keys, and the scripts list the baselines in the order of theirs.
    environment.policies["json.dumps_kwargs"] = {"ensure_ascii": False, "separators": (",", ":")}
    environment.globals.update(MAX_TABLE_ROWS=MAX_TABLE_ROWS, COMPARED_FIGURES=FIGURES)
    environment.filters.update(
        counted=counted,
        csp_hash=_csp_hash,
        describe_bound=describe_bound,
        describe_space=describe_space,
        findings=back_test.findings,
        gain_with_interval=gain_with_interval,
        hit_rates=back_test.hit_rates,
        listing=listing,
        movements=movements,
        number=_number,
        precision_note=precision_note,
        reuse_note=reuse_note,
        size_in_words=size_in_words,
        three_decimals=three_decimals,
        two_decimals=two_decimals,
        untested_note=untested_note,
    )
    return environment


def _escape_control_characters(value: object) -> object:
    """Make invisible characters in users' text visible. Markup from a macro or marked as safe is left as it is."""
    is_plain_text = isinstance(value, str) and not hasattr(value, "__html__")
    return printable(str(value)) if is_plain_text else value


def _number(value: float, format_spec: str = ",") -> str:
    return format(value, format_spec)


def _csp_hash(text: str) -> str:
    """Return the hash by which a Content-Security-Policy allows an inline script or style sheet."""
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _read_asset(name: str) -> str:
    return (resources.files("ucan_dist.report") / "assets" / name).read_text("utf-8")
