import subprocess
import sys

import numpy as np
import pytest
import torch
from made_up import tensor, unit
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import roc_auc_score
from sklearn.neural_network import MLPClassifier

from ucan_dist.device import best_device, to_device
from ucan_dist.evaluate.label_probes import ProbeTest
from ucan_dist.evaluate.probes import ProbeFolds, ProbeInputs, probe_domains
from ucan_dist.evaluate.retrieval import RetrievalEval


def probe_inputs(rows):
    folds = to_device(ProbeFolds.of(torch.ones(1000), torch.ones(len(rows) - 1000)), best_device())
    return ProbeInputs(folds, tensor(rows[:1000]), tensor(rows[1000:]))


def p_value(labels, queries, gallery):
    search = to_device(RetrievalEval.of(*labels, least_queries=1), best_device())
    return search.retrieve(queries, gallery, tested=True).p_value


def test_pairs_of_different_widths_are_probed_as_they_are_alone():
    rng = np.random.default_rng(0)
    pairs = [tuple(probe_inputs(rng.normal(shift, size=(1500, width))) for shift in (0, 0.3)) for width in (8, 5, 8)]
    together = [auc.linear for auc in probe_domains(pairs)]
    assert together == pytest.approx([probe_domains([pair])[0].linear for pair in pairs], abs=1e-4)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_stacked_probes_agree_with_scikit_learn():
    rng = np.random.default_rng(0)
    base, same, shifted, stretched = rng.normal(size=(4, 2500, 8))
    others = [same, shifted + 0.3, stretched * np.array([2.5, 0.4, 1, 1, 1, 1, 1, 1])]
    aucs = probe_domains([(probe_inputs(base), probe_inputs(other)) for other in others])
    for other, auc in zip(others, aucs, strict=True):
        train, test = np.concatenate([base[1000:], other[1000:]]), np.concatenate([base[:1000], other[:1000]])
        linear, nonlinear = (
            roc_auc_score(np.repeat([0, 1], 1000), model.fit(train, np.repeat([0, 1], 1500)).predict_proba(test)[:, 1])
            for model in (LinearDiscriminantAnalysis(), MLPClassifier((64,), max_iter=60, random_state=0))
        )
        assert auc.linear == pytest.approx(linear, abs=0.04)
        assert auc.nonlinear == pytest.approx(max(linear, nonlinear), abs=0.04)
    assert aucs[2].linear < 0.56 < 0.75 < aucs[2].nonlinear
    assert probe_domains([(probe_inputs(base), probe_inputs(others[2]))])[0].nonlinear == pytest.approx(
        aucs[2].nonlinear, abs=0.005
    )


def test_label_placements_average_to_each_class_auc():
    rng = np.random.default_rng(0)
    labels = rng.integers(4, size=300)
    scores = (rng.normal(size=(300, 4)) + np.eye(4)[labels]).round(1)
    test = to_device(ProbeTest.of(labels, np.arange(4)), best_device())
    shares = test.auc(tensor(scores), tensor(np.eye(4))).values.cpu().numpy()
    for label in range(4):
        assert shares[labels == label].mean() == pytest.approx(roc_auc_score(labels == label, scores[:, label]))


@pytest.mark.parametrize("meaningless", ["queries", "gallery"])
def test_the_p_value_holds_when_one_side_is_meaningless(meaningless):
    """Clustered queries share their hits, which a test that treats them as independent takes for evidence."""
    rng, p_values = np.random.default_rng(0), []
    for _ in range(200):
        centres, labels = rng.normal(size=(4, 8)), rng.integers(4, size=(2, 120))
        queries, gallery = (tensor(unit(centres[side] + 0.1 * rng.normal(size=(120, 8)))) for side in labels)
        assert p_value(labels, queries, gallery) < 1e-6
        rng.shuffle(labels[int(meaningless == "gallery")])
        p_values.append(p_value(labels, queries, gallery))
    assert np.mean(np.array(p_values) < 0.05) <= 0.05


def test_wide_probes_are_solved_after_the_caller_has_set_the_number_of_threads():
    """MKL's LU then crashes or hangs on a stack, so this runs in a process of its own."""
    script = """
import torch
from ucan_dist.evaluate.probes import ProbeFolds, ProbeInputs, probe_domains

torch.set_num_threads(2)
torch.manual_seed(0)
folds, rows = ProbeFolds.of(torch.ones(1000), torch.ones(0)), torch.randn(2, 1000, 256)
pairs = [(ProbeInputs(folds, rows[0], None), ProbeInputs(folds, rows[1] + shift, None)) for shift in (0, 0.5)]
print(*(auc.linear for auc in probe_domains(pairs)))
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, check=True)
    assert list(map(float, printed.stdout.split())) == pytest.approx([0.5, 1], abs=0.06)
