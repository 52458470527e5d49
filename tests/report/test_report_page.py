"""The page in real releases, and in a real browser."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pipeline_support import ALIGN, arguments, cities, names, only, with_vectors, write_input

import ucan_dist
from ucan_dist.data.arrow_vectors import vector_matrix
from ucan_dist.pipeline import page as page_stage
from ucan_dist.release.cleanup import remove
from ucan_dist.release.fit_history import read_rows
from ucan_dist.release.manifest import CURVES, MANIFEST, PLOT_DATA, REPORT, Stamp
from ucan_dist.release.output import Output
from ucan_dist.report.curves import DRAWN_CURVES
from ucan_dist.report.facts import stored_facts

HOSTILE = '</script><img src=x onerror="document.title=1">'
INKS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return new Set(new Uint32Array(data.buffer)).size;
}"""


def exhibits_of(release):
    return stored_facts(Output(release.output), release.name).plot_data


def test_the_trials_and_the_choice_are_kept(trained):
    exhibits = exhibits_of(trained.release)
    for name in ("south", "east"):
        tried = exhibits.domains[name].tried
        assert sorted(trial.alpha for trial in tried) == ALIGN["alpha"]
        assert [trial.alpha for trial in tried if trial.chosen] == [trained.release.report.domains[name].alpha]
        assert all(trial.step == 24 and 0.4 < trial.nonlinear_auc <= 1 and trial.precision > 0.5 for trial in tried)
        assert len({tuple(frame) for frame in exhibits.domains[name].points}) == 7


def test_the_sample_neighbours_are_those_of_the_raw_vectors_and_of_search(trained):
    table, north = cities(), only(cities(), "north")
    raw = dict(zip(table["id"].to_pylist(), vector_matrix(table["vector"]), strict=True))
    category = dict(zip(table["id"].to_pylist(), table["category"].to_pylist(), strict=True))
    pools = vector_matrix(north["vector"]), trained.release.alignment.transform(vector_matrix(north["vector"]), "north")
    examples = exhibits_of(trained.release).domains["east"].examples
    assert len(examples) == 4
    for query, *found in examples:
        asked = raw[query.id], trained.release.alignment.transform([raw[query.id]], "east")[0]
        for rows, pool, vector in zip(found, pools, asked, strict=True):
            nearest = np.argsort(-pool @ vector / np.linalg.norm(pool, axis=1))[:5]
            assert rows == [(f"north-{place}", [category[f"north-{place}"]]) for place in nearest]


def test_the_command_says_where_the_page_is_and_saves_it(trained, ucan, place, tmp_path):
    stored = Path(json.loads(ucan("report", trained.output, "--json").out)["page"])
    assert f"Report page: {stored}\n" in ucan("report", trained.output).out
    assert ucan("report", trained.output, "--html", f"{place}/new/page.html").code == 0
    assert Output(place).folder.read("new/page.html") == stored.read_bytes()

    (tmp_path / "data.parquet").write_text("precious")
    assert ucan("report", trained.output, "--html", tmp_path / "data.parquet").code == 2
    assert ucan("report", trained.output, "--html", tmp_path / "data.parquet" / "page.html").code == 2
    assert (tmp_path / "data.parquet").read_text() == "precious"


def test_a_driver_that_fits_nothing_draws_the_page_without_torch(trained):
    script = f"""
import sys
from ucan_dist.pipeline import page
from ucan_dist.pipeline import run
from ucan_dist.report.facts import stored_facts
facts = stored_facts(run.Output({trained.output!r}), {trained.release.name!r})
print(len(page.draw_page(facts)), "torch" in sys.modules)
"""
    size, has_torch = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert (int(size), has_torch) == (trained.release.manifest.files["report.html"].size, "False")


def test_a_page_that_cannot_be_drawn_is_told_of_and_can_be_drawn_later(trained, output, ucan, monkeypatch, tmp_path):
    monkeypatch.setattr(page_stage, "draw_page", lambda _: 1 / 0)
    done = ucan(*arguments(trained.config.input, output, align__reuse=output))
    assert done.code == 0
    assert "Warning: the release will have no report.html, since drawing it failed. ZeroDivisionError" in done.err
    assert "Report page: none was stored" in done.out
    assert ucan("report", output, "--html", tmp_path / "page.html").code == 0
    assert f"Against <code>{trained.release.name}" in (tmp_path / "page.html").read_text()


def test_a_release_without_exhibits_is_reported_extended_and_removed(output, ucan, look, tmp_path):
    folder, manifest = Output(str(output)).open()
    report = json.loads(folder.read(REPORT))
    folder.write(REPORT, json.dumps({key: value for key, value in report.items() if "page" not in key}).encode())
    folder.remove([PLOT_DATA, "report.html"])
    files = {name: Stamp.of(folder.read(name)) for name in manifest.files if folder.has(name)}
    folder.write(MANIFEST, manifest.model_copy(update={"files": files}).model_dump_json().encode())

    assert ucan("report", output, "--html", tmp_path / "old.html").code == 0
    page = look(tmp_path / "old.html")
    assert "fitted without pictures" in page.inner_text("#pictures")
    assert page.locator("#domains tbody tr").count() == 3

    source = write_input(tmp_path / "in", cities(west=400), files=1)
    done = ucan(*arguments(source, output, align__reuse=output, align__steps=0, align__start="anchored"))
    assert done.code == 0, done.err
    page = look(ucan_dist.load(output).report.page)
    assert "without pictures" not in page.inner_text("#pictures")
    assert "New domains: west." in page.inner_text("#change")
    page.select_option("#chosen", label="south")
    assert "Like south" in page.inner_text("#neighbours")  # A reused domain is drawn again from the new input.
    assert remove(Output(str(output)), names(output)[0])
    assert len(names(output)) == 1


def test_every_section_is_drawn_and_follows_the_chosen_domain(trained, look):
    page = look(trained.release.report.page)
    assert page.inner_text("h1") == "2 of 2 source domains verified"
    sections = [section.get_attribute("id") for section in page.locator("section").all()]
    wanted = [
        "pictures",
        "training",
        "curves",
        "means",
        "alpha",
        "baselines",
        "neighbours",
        "index",
        "rejected",
        "time",
        "change",
    ]
    assert [section for section in sections if section in wanted] == wanted
    canvases = page.locator("canvas[role=img]")
    assert canvases.count() == 4 + 14 + 2
    assert min(canvases.evaluate_all(f"all => all.map({INKS})")) > 5
    assert page.locator("#baselines td:first-child").all_inner_texts() == ["raw", "chosen", "centre"]
    matches = [page.locator(f"#neighbours td:nth-child({column}) .match").count() for column in (1, 2)]
    assert matches[0] < 15 < matches[1]

    page.click("#domains button:text-is('east')")
    east = trained.release.report.domains["east"]
    curve = [row for row in read_rows(trained.release.folder.read(CURVES)) if row["domain"] == "east"]
    last_points = page.locator("#curves circle:last-child title").all_text_contents()
    assert last_points == [f"Step {ALIGN['steps']}: {curve[-1][name]:.4g}" for name in DRAWN_CURVES]
    assert page.locator("#alpha circle.chosen").count() == 3
    assert page.inner_text("#alpha tr.chosen td").endswith(f" {east.alpha:g}, chosen")
    shown = page.locator("#baselines tr.chosen td").all_inner_texts()
    assert float(shown[2]) == pytest.approx(east.after.nonlinear_auc, abs=0.0051)
    assert page.locator("#neighbours .domain").all_inner_texts() == ["east"] * 4


def test_users_text_stays_text_and_nothing_else_may_run(cluster, tmp_path, ucan, look, browser):
    table = only(cities(), "north", "east")
    for column in ("id", "domain", "category"):
        texts = pa.array([HOSTILE + text for text in table[column].to_pylist()])
        table = table.set_column(table.column_names.index(column), column, texts)
    vectors = vector_matrix(table["vector"]).copy()
    vectors[0] = np.nan
    source = write_input(tmp_path / "in", with_vectors(table, vectors), files=1)
    (source / "0.parquet").rename(source / "<img src=x>.parquet")
    assert ucan(*arguments(source, tmp_path / "out", align__method="centre")).code == 3  # The only source fails.

    file = ucan_dist.load(tmp_path / "out", names(tmp_path / "out")[0]).report.page
    page = look(file)
    page.click("#verdict button")
    assert page.input_value("#chosen") == f"{HOSTILE}east"
    assert all(HOSTILE in page.inner_text(f"#{part}") for part in ("pictures", "domains", "neighbours"))
    assert page.locator("#means button").first.get_attribute("title").startswith(HOSTILE)  # Its text is shortened.
    assert "row 1 of <img src=x>.parquet" in page.inner_text("#rejected")
    assert "no snapshots" in page.inner_text("#training")
    assert page.locator("img").count() == 0

    tampered = tmp_path / "tampered.html"
    tampered.write_text(Path(file).read_text().replace("</main>", "<script>document.title = 'ran'</script></main>"))
    with browser.new_page(offline=True) as other:
        other.goto(tampered.as_uri())
        assert other.title() == page.title() != "ran"


def test_the_tiles_and_the_menu_follow_the_chosen_domain_and_the_back_button(trained, look):
    page, domains = look(trained.release.report.page), trained.release.report.domains

    def assert_shows(name, *sources):
        page.wait_for_function("name => chosen.selectedOptions[0].text === name", arg=name)
        figures = [float(text.split()[-1]) for text in page.locator(".tiles .figure").all_inner_texts()]
        fields = ("precision", "transfer", "linear_auc", "nonlinear_auc")
        means = [np.mean([getattr(domains[source].after, field) for source in sources]) for field in fields]
        assert figures == pytest.approx(means, abs=0.0051)
        assert page.locator("#domains tr.chosen .domain").all_inner_texts() == [name] * (len(sources) == 1)

    assert_shows("All domains", "south", "east")
    page.select_option("#chosen", label="east")
    page.click("nav a:text-is('Domains')")
    assert_shows("east", "east")
    page.click("#domains td button:text-is('south')")
    assert_shows("south", "south")
    page.reload()
    assert_shows("south", "south")
    page.go_back()
    assert_shows("east", "east")
    page.evaluate("history.go(-2)")
    assert_shows("All domains", "south", "east")


def test_the_keyboards_focus_stays_on_a_control_that_is_drawn_again(trained, look):
    page = look(trained.release.report.page)
    for control in ("#domains th button:text-is('Rows')", "#domains td button:text-is('east')", "#means button"):
        page.locator(control).last.press("Enter")
        assert page.locator(control).last.evaluate("node => node === document.activeElement")
    page.locator("#pictures .legend button").last.press("Enter")
    assert page.evaluate("document.activeElement.ariaPressed") == "true"
