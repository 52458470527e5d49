"""Settings in YAML files and in `--set`."""

import math

import pytest

from ucan_dist.config import Config
from ucan_dist.errors import InputError


def read_settings(folder, text, *assignments):
    (folder / "job.yaml").write_text("input: in\noutput: out\n" + text)
    return Config.read(folder / "job.yaml", assignments)


def test_dotted_keys_join_their_section_and_set_overrides_them(tmp_path):
    text = "align.steps: 0\nalign.alpha.low: 1\nalign.alpha.high: 9\nalign:\n  seed: 3\ncolumns.id: a.b\n"
    config = read_settings(tmp_path, text)
    assert (config.align.steps, config.align.seed, config.align.alpha.high, config.columns.id) == (0, 3, 9, "a.b")
    assert read_settings(tmp_path, text, "align.steps=7").align.steps == 7


def test_an_alias_repeats_a_value(tmp_path):
    config = read_settings(tmp_path, "keep: &labels [a, b]\nfilters: *labels\n")
    assert config.keep == config.filters == ("a", "b")


def alias_bomb(copies, levels):
    lines = [f"k{level}: &k{level} [{', '.join([f'*k{level - 1}'] * copies)}]" for level in range(1, levels)]
    return "\n".join(["k0: &k0 [x]", *lines, f"keep: *k{levels - 1}"])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("align:\n  steps: 0\nalign:\n  seed: 1\n", 'line 5, "align" is given twice'),
        ("align:\n  steps: 0\n  steps: 1\n", 'line 5, "steps" is given twice'),
        ("align:\n  steps: 0\nalign.steps: 1\n", "align.steps is given twice"),
        ("exclude: *.pkl\n", "in line 3: while scanning an alias.*put quotes"),
        ("align.stepz: 1\n", "Did you mean align.steps"),
        ("keep: " + "[" * 5000 + "]" * 5000, "nested more than 20 levels"),
        ("keep:\n" + "- " * 5000 + "x", "nested more than 20 levels"),
        (alias_bomb(9, 30), "with its aliases written out"),
        (alias_bomb(1, 5000), "with its aliases written out"),
        ("keep: &self [*self]", "recursive"),
    ],
    ids=range(10),
)
def test_files_that_are_refused(tmp_path, text, expected):
    with pytest.raises(InputError, match=expected):
        read_settings(tmp_path, text)


def test_null_empties_a_list_and_leaves_a_searched_setting_at_its_default(tmp_path):
    config = read_settings(tmp_path, "keep: [category]\nalign: {alpha: 3}\n", "keep=null", "align.alpha=null")
    assert (config.keep, config.align.alpha) == ((), None)


@pytest.mark.parametrize("name", ["alpha", "beta", "pairwise", "label_pull", "noise", "learning_rate"])
@pytest.mark.parametrize("value", ["inf", "[1, .inf]", "nan"])
def test_only_alpha_may_be_infinite(tmp_path, name, value):
    if name == "alpha" and value != "nan":
        assert read_settings(tmp_path, "", f"align.alpha={value}").align.alpha[-1] == math.inf
    else:
        with pytest.raises(InputError, match=f"Bad setting align.{name}: should be (a finite number|greater)"):
            read_settings(tmp_path, "", f"align.{name}={value}")
