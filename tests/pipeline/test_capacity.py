"""What a run asks of clusters that the tests cannot start, which are stood in for by their counts."""

from types import SimpleNamespace
from unittest import mock

import pytest

from ucan_dist import InputError, UcanError
from ucan_dist.config import Resources
from ucan_dist.pipeline.capacity import Capacity


def capacity(present, autoscales=False, **resources):
    with mock.patch("ucan_dist.pipeline.capacity.has_autoscaler", return_value=autoscales):
        return Capacity(SimpleNamespace(cluster_resources=lambda: present), Resources(**resources))


@pytest.mark.parametrize("kind", ["CPU", "GPU"])
def test_workers_always_fit_on_nodes_of_one_device(kind):
    for devices in range(1, 9):
        for workers in range(1, 40):
            share = capacity({"CPU": devices, kind: devices}).for_worker(workers)[kind]
            assert 10_000 // round(10_000 * share) * devices >= workers


def test_a_lost_gpu_is_not_asked_for_again():
    present = {"CPU": 16, "GPU": 2}
    fixed = capacity(present, gpus=2)
    assert (fixed.for_worker(2)["GPU"], fixed.for_task(device=True)["num_gpus"]) == (1, 0.125)
    present["GPU"] = 1
    assert (fixed.gpus, fixed.for_worker(2)["GPU"]) == (1, 0.5)
    present["GPU"] = 0
    with pytest.raises(UcanError, match="lost its last GPU"):
        fixed.check()


def test_an_autoscaler_is_given_work_for_every_gpu_and_training_shares_those_that_came():
    assert capacity({"CPU": 4}, autoscales=True).gpus == 0
    present = {"CPU": 4, "GPU": 2}
    scaling = capacity(present, autoscales=True, gpus=4)
    assert (scaling.workers, scaling.for_worker(4)["GPU"]) == (4, 0.5)
    with pytest.raises(InputError, match="at most 2"):
        capacity(present, gpus=4)
    present.clear()
    scaling.check()


def test_gpus_can_be_left_alone():
    assert capacity({"CPU": 4, "GPU": 1}, gpus=0).for_task(device=True) == {"num_cpus": 1, "num_gpus": 0}
