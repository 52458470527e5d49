"""The example notebook runs from top to bottom, and a fit's progress is one output of its cell."""

import json
import logging
import sys
from types import SimpleNamespace

import pytest
from paths import ROOT
from waiting import wait_until

from ucan_dist import progress


@pytest.fixture
def outputs(monkeypatch):
    """Stands in for a notebook's kernel, and lists every state of each output that is displayed."""
    shown = []

    def display(forms, raw, display_id):
        shown.append(states := [forms])
        return SimpleNamespace(update=lambda forms, raw: states.append(forms))

    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: SimpleNamespace(kernel=True)))
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    monkeypatch.setattr(progress.LOGGER, "parent", logging.RootLogger(logging.WARNING))
    return shown


def test_the_example_runs_and_shows_what_it_says(tmp_path, monkeypatch, outputs, capsys):
    monkeypatch.chdir(tmp_path)
    cells, names = json.loads((ROOT / "examples/cities.ipynb").read_text())["cells"], {}
    for cell in (cell for cell in cells if cell["cell_type"] == "code"):
        exec("".join(cell["source"]), names)
    hits = names["hits"]
    assert hits["aligned"].count(hits["query"]) > hits["raw"].count(hits["query"]) + 2
    assert names["loaded"].verdicts == {"verified": 2}
    assert names["accuracy"] > 0.9
    assert names["adata"].obsm["X_ucan"].shape == names["vectors"].shape
    assert [states[-1]["text/plain"].endswith("2 verified") for states in outputs] == [True, True]
    assert capsys.readouterr().err == ""


def test_a_notebooks_bar_moves_and_goes_when_its_stage_fails(outputs, monkeypatch):
    monkeypatch.setattr(progress, "NOTEBOOK_SECONDS", 0.01)
    stages = progress.Progress()
    with stages.stage("scan"):
        stages.count(1, 4)
        wait_until(lambda: '<progress value="1" max="4">' in outputs[0][-1]["text/html"])
        stages.summary = "<b> rows"
    with pytest.raises(KeyboardInterrupt), stages.stage("tune"):
        raise KeyboardInterrupt
    (states,) = outputs
    assert states[-1]["text/html"].endswith("s  &lt;b&gt; rows</pre>")

    monkeypatch.setattr(progress.LOGGER, "level", logging.WARNING)
    with progress.Progress().stage("scan"):
        assert len(outputs) == 1
