"""What the page of a real release says before its reader scrolls, on a laptop and on a phone."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from pipeline_support import arguments, cities, names, only, write_input

import ucan_dist
from ucan_dist.demo import made_up_cities

LAPTOP, PHONE = {"width": 1280, "height": 720}, {"width": 390, "height": 844}
A4_TEXT = {"width": 700, "height": 1000}


@pytest.fixture
def first_screen(look):
    """Returns the title and the two answers of an output's newest page, and checks that they need no scrolling."""

    def read(output):
        page = look(ucan_dist.load(output, names(output)[-1]).report.page)
        parts = [page.locator(part) for part in ("h1", "#against-raw", "#against-last")]
        for screen in (PHONE, LAPTOP):
            page.set_viewport_size(screen)
            assert max(box["y"] + box["height"] for box in (part.bounding_box() for part in parts)) < screen["height"]
            assert page.evaluate("document.documentElement.scrollWidth") <= screen["width"]
        return page, *(" ".join(part.inner_text().split()) for part in parts)

    return read


@pytest.fixture
def night(ucan, output, tmp_path):
    def run(table, **settings):
        source = write_input(tmp_path / "in", table, files=1)
        return ucan(*arguments(source, output, align__reuse=output, **settings))

    return run


def with_wrong_labels_in_south(share):
    table = cities()
    labels, rows = np.array(table["category"]), np.flatnonzero(pc.equal(table["domain"], "south"))
    rows = rows[: int(share * len(rows))]
    labels[rows] = np.random.default_rng(0).permutation(labels[rows])
    return table.set_column(table.column_names.index("category"), "category", pa.array(labels, pa.string()))


def test_a_first_release_says_how_much_better_search_is(trained, first_screen):
    _, _, against_raw, against_last = first_screen(trained.output)
    gain = trained.release.report.gain
    assert "Search into the target is better than with the raw vectors." in against_raw
    assert f"goes from {gain.raw:.3f} to {gain.aligned:.3f}" in against_raw
    assert "There is no earlier release" in against_last


def test_a_published_release_that_lost_precision_says_where_and_how_much(trained, output, night, first_screen, ucan):
    done = night(with_wrong_labels_in_south(0.6), limits__precision_lost=1)
    assert done.code == 0
    before, after = (
        release.report.domains["south"].after.precision for release in (trained.release, ucan_dist.load(output))
    )
    sentence = f"Precision fell from {before:.2f} to {after:.2f} in south"

    page, title, _, against_last = first_screen(output)
    assert title == "2 of 2 source domains verified, with losses since the last release"
    assert f"1 domain got worse since the last release. {sentence}" in against_last
    assert f"{before:.2f} → {after:.2f}" in page.locator("#change td .lost").first.inner_text()
    assert sentence in " ".join(done.out.split())
    worst = json.loads(ucan("report", output, "--json").out)["comparison"]["losses"][0]
    assert worst == {"domain": "south", "figure": "precision", "before": before, "after": after, "clear": True}


def test_a_published_release_that_lost_a_domain_names_it(output, night, first_screen):
    assert night(only(cities(), "north", "south"), limits__rows_lost=0.5).code == 0
    _, title, _, against_last = first_screen(output)
    assert "with losses" in title
    assert "The domain east is gone, with 800 rows." in against_last


def test_a_release_that_was_held_back_says_so_and_why(output, night, first_screen):
    assert night(with_wrong_labels_in_south(1)).code == 3
    page, title, against_raw, against_last = first_screen(output)
    assert title == "Held back when it was built"
    assert "It is better in 1 of 2 source domains." in against_raw
    assert "south" in against_raw
    assert "Precision fell" in against_last
    reason = page.locator(".card", has_text="held back").bounding_box()
    assert reason["y"] + reason["height"] < LAPTOP["height"]


def test_300_domains_with_long_names_can_be_read_on_a_phone_and_on_paper(cluster, tmp_path, ucan, first_screen):
    towns = {f"a town with a rather long name, number {number}": 300 if number < 12 else 10 for number in range(299)}
    source = write_input(tmp_path / "in", made_up_cities({"capital": 600} | towns, 16), files=1)
    output = tmp_path / "out"
    assert ucan(*arguments(source, output, align__method="centre")).code in (0, 3)
    page, _, against_raw, _ = first_screen(output)
    assert "of 299 source domains" in against_raw
    assert page.evaluate("document.querySelectorAll('*').length") < 4_000

    domains = ucan_dist.load(output, names(output)[0]).report.domains
    order = page.locator("#means button").evaluate_all("all => all.map(button => button.title)")
    for verdict in ("failed", "unverified", "verified"):
        gains = [domains[name].gain for name in order if domains[name].verdict == verdict and domains[name].gain]
        standing = [(gain.outcome != "worse", gain.aligned - gain.chance) for gain in gains]
        assert standing == sorted(standing)

    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 23, 28)"
    assert page.locator("#means button").evaluate_all("all => all.every(one => one.scrollWidth <= one.clientWidth)")
    assert len(set(page.locator("#means button").all_inner_texts())) == 300
    assert page.locator("#domains tbody tr").count() == 20
    page.fill("#domains input", "NUMBER 296")
    assert page.locator("#domains .domain").all_inner_texts() == [list(towns)[296]]
    name, last_figure = page.locator("#domains .domain"), page.locator("#domains td").last
    last_figure.scroll_into_view_if_needed()
    assert 0 <= name.bounding_box()["x"] < last_figure.bounding_box()["x"] < PHONE["width"]

    page.fill("#domains input", "")
    page.set_viewport_size(A4_TEXT)
    page.emulate_media(media="print")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("#domains tbody tr").count() == 300
    assert page.evaluate("document.documentElement.scrollWidth") <= A4_TEXT["width"]
