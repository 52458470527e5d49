"""An alignment in a notebook: saved and loaded, summed up, and shown."""

import base64
import copy
import logging
import pickle
import re
import shutil
import zlib
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from made_up import cities
from paths import ROOT

import ucan_dist
from ucan_dist import Alignment, InputError, UcanError
from ucan_dist.release import saved
from ucan_dist.report import raster

MARKUP = '<img src=x onerror="alert(1)">$$'


@pytest.fixture(scope="module")
def data():
    vectors, domains, labels = cities({"t": 400, MARKUP: 300, "one": 1})
    return vectors, domains, np.where(labels == labels[0], "</div><script>", labels)


@pytest.fixture(scope="module")
def alignment(data):
    return ucan_dist.fit(*data[:2], keep={"<b>kind": data[2]}, start="anchored", steps=0)


def assert_same(loaded, alignment, data):
    np.testing.assert_array_equal(loaded.transform(*data[:2]), alignment.transform(*data[:2]))
    assert loaded.summary().equals(alignment.summary())
    assert (repr(loaded), loaded._repr_html_()) == (repr(alignment), alignment._repr_html_())


def test_a_loaded_alignment_is_the_saved_one_on_any_store(place, data, alignment):
    for uri in (f"{place}/new/cities[1].ucan", f"{place}/folder/", place, "memory://saved/cities"):
        alignment.save(uri)
        alignment.save(uri)
        assert_same(Alignment.load(uri), alignment, data)


def test_an_alignment_that_has_been_used_can_be_pickled_and_copied(data, alignment):
    alignment.transform(*data[:2])
    for again in (pickle.loads(pickle.dumps(alignment)), copy.deepcopy(alignment)):
        assert_same(again, alignment, data)


def test_saving_replaces_no_file_but_a_saved_alignment(tmp_path, alignment):
    notes = tmp_path / "notes.txt"
    notes.write_text("mine")
    with pytest.raises(InputError, match="not a saved alignment"):
        alignment.save(notes)
    with pytest.raises(InputError, match="Cannot write"):
        alignment.save(notes / "below")
    with pytest.raises(InputError, match=r"not a file that `Alignment\.save` has written"):
        Alignment.load(notes)
    with pytest.raises(InputError, match="no saved alignment"):
        Alignment.load(tmp_path)
    with pytest.raises(InputError, match="Give a path"):
        alignment.save(None)
    alignment.save(tmp_path)
    replace(alignment, ranking="csls").save(tmp_path)
    assert Alignment.load(tmp_path).ranking == "csls"
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", saved.FILE_NAME}
    assert notes.read_text() == "mine"


def test_a_file_that_is_cut_short_or_changed_is_refused_and_can_be_saved_again(tmp_path, alignment):
    path = tmp_path / "cities.ucan"
    alignment.save(path)
    whole = path.read_bytes()
    for position in (0, 3, 7, *np.geomspace(45, len(whole) - 1, 40).astype(int)):
        flipped = whole[:position] + bytes([whole[position] ^ 1]) + whole[position + 1 :]
        for damaged in (whole[:position], flipped):
            path.write_bytes(damaged)
            with pytest.raises(InputError, match=r"damaged or cut short|not a file that"):
                Alignment.load(path)
    alignment.save(path)
    assert path.read_bytes() == whole


def test_a_chained_uri_can_be_loaded_and_is_not_written_to(tmp_path, alignment):
    alignment.save(tmp_path / "saved" / "cities")
    uri = f"zip://cities::{shutil.make_archive(tmp_path / 'all', 'zip', tmp_path / 'saved')}"
    with pytest.raises(InputError, match="chained URI"):
        alignment.save(uri)
    for chained in (uri, f"simplecache::file://{tmp_path}/saved/cities"):
        assert Alignment.load(chained).to_files() == alignment.to_files()
    with pytest.raises(InputError, match="not a file that"):
        Alignment.load(uri.replace("cities", "towns"))


def test_a_newer_format_is_refused(tmp_path, alignment, monkeypatch):
    monkeypatch.setattr(saved, "format_for", lambda description: 99)
    alignment.save(tmp_path)
    with pytest.raises(UcanError, match=r"format 99.*Upgrade"):
        Alignment.load(tmp_path)


@pytest.mark.parametrize("stored", ["format1", "format2", "format3"])
def test_a_release_gives_its_alignment_and_is_never_saved_into(tmp_path, stored):
    output = shutil.copytree(ROOT / "tests/support" / stored / "out", tmp_path / "out")
    release = ucan_dist.load(output)
    release.alignment.save(tmp_path / "cities.ucan")
    for path in (output, release.folder.uri(), tmp_path / "cities.ucan"):
        loaded = Alignment.load(path)
        assert loaded.to_files() == release.alignment.to_files()
        assert loaded.provenance.space == release.space
        assert loaded.provenance.reference.keys() == loaded.maps.keys()
        assert f"into <bdi>{release.report.target}" in loaded._repr_html_()
    for path in (output, release.folder.uri()):
        with pytest.raises(InputError, match="output of a run"):
            release.alignment.save(path)
    for path in (output / "releases", release.folder.uri("cities.ucan"), release.folder.uri("aligned/")):
        with pytest.raises(InputError, match="among the releases"):
            release.alignment.save(path)
    release.alignment.save(tmp_path / "releases/cities.ucan")


def test_the_summary_has_each_domains_figures(alignment):
    summary, report = alignment.summary(), alignment.domains[MARKUP]
    assert list(summary["domain"]) == ["t", MARKUP, "one"]
    assert list(summary["verdict"]) == ["target", "verified", "unverified"]
    assert list(summary["rows"]) == [400, 300, 1]
    row = summary.iloc[1]
    assert (row["raw_precision"], row["precision"]) == (report.before.precision, report.after.precision)
    assert 0 < row["gain_low"] < row["gain"] == report.gain.difference < row["gain_high"]
    assert summary["precision"].isna().tolist() == [True, False, True]
    assert summary["alpha"].dtype == float
    gain = f"{report.gain.raw:.3f} -> {report.gain.aligned:.3f}"
    assert re.fullmatch(
        f"<Alignment of 3 domains into 't', .* 1 unverified, 1 verified, precision {gain}>", repr(alignment)
    )


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.text += text


def pixels(uri):
    data = base64.b64decode(uri.removeprefix("data:image/png;base64,"))
    height = int.from_bytes(data[20:24])
    lines = np.frombuffer(zlib.decompressobj().decompress(data[41:]), np.uint8).reshape(height, -1)
    return lines[:, 1:].reshape(height, -1, 3)


def test_the_pictures_need_no_script_and_users_text_stays_text(alignment):
    page = Page(alignment._repr_html_())
    assert not {tag for tag, _ in page.elements} & {"script", "style", "iframe", "link"}
    assert not {name for _, attributes in page.elements for name in attributes} & {"id", "onerror", "href"}
    for text in (MARKUP, "</div><script>", "Coloured by <b>kind", "is better than with the raw vectors"):
        assert text in page.text
    images = {attributes["alt"]: pixels(attributes["src"]) for tag, attributes in page.elements if tag == "img"}
    assert len(images) == 6

    def gap(image):
        centres = [np.argwhere((image == colour).all(-1)).mean(0) for colour in raster.rgb(["#0072b2", "#009e73"])]
        return np.linalg.norm(centres[0] - centres[1])

    assert gap(images["Raw rows, coloured by domain"]) > 3 * gap(images["Aligned rows, coloured by domain"])
    assert "<img" not in Alignment.from_files(*alignment.to_files())._repr_html_()


def test_fit_reports_its_stages_unless_told_not_to(data, capsys, caplog):
    with caplog.at_level(logging.INFO, "ucan_dist"):
        ucan_dist.fit(*data[:2], method="centre", progress=False)
        assert not caplog.records
        ucan_dist.fit(*data[:2], method="centre")
    assert [record.getMessage().split()[0] for record in caplog.records] == [
        "sample",
        "start",
        "tune",
        "train",
        "check",
    ]
    assert capsys.readouterr() == ("", "")
