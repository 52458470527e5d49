"""What a run asks of clusters that the tests cannot start, which are stood in for by their counts."""

from types import SimpleNamespace

import pytest

from ucan_dist import InputError, UcanError
from ucan_dist.config import Resources
from ucan_dist.pipeline.capacity import Capacity


def capacity(present, scales_to=None, **resources):
    state = SimpleNamespace(state=SimpleNamespace(get_max_resources_from_cluster_config=lambda: scales_to))
    ray = SimpleNamespace(cluster_resources=lambda: present, _private=SimpleNamespace(state=state))
    return Capacity(ray, Resources(**resources))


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


def test_an_autoscaler_is_asked_for_what_it_can_start_and_no_more():
    present, most = {"CPU": 4}, {"CPU": 64, "GPU": 4}
    assert capacity(present, most).gpus == 0
    scaling = capacity(present, most, gpus=4)
    present.clear()
    scaling.check()
    assert scaling.workers == 4
    with pytest.raises(InputError, match="at most 4"):
        capacity(present, most, gpus=5)


def test_gpus_can_be_left_alone():
    assert capacity({"CPU": 4, "GPU": 1}, gpus=0).for_task(device=True) == {"num_cpus": 1, "num_gpus": 0}
