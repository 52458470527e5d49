"""Maps applied in stacks, against the same maps applied one at a time."""

import dataclasses
import pickle

import numpy as np
import pytest
import torch

from ucan_dist.align.model import Alignment, ClusterShifts, DomainMap
from ucan_dist.device import memory_scale, retry_out_of_memory
from ucan_dist.gpu_access import gpu_grant
from ucan_dist.numerics import neighbours
from ucan_dist.numerics.sphere import unit
from ucan_dist.records import DomainReport

WIDTH = 12


def random_map(number):
    generator = torch.Generator().manual_seed(number)

    def draw(*shape):
        return torch.randn(*shape, generator=generator) / 3

    hidden = (0, 8, 16)[number % 3]
    layers = (draw(WIDTH, hidden), draw(1, hidden), draw(hidden, WIDTH), draw(1, WIDTH)) if hidden else ()
    return DomainMap(draw(WIDTH, WIDTH), draw(WIDTH), layers, residual=number % 7 != 1)


@pytest.fixture
def alignment():
    return Alignment("auto", "0", {str(number): random_map(number) for number in range(200)}, {})


@pytest.fixture(scope="module")
def rows():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(6_000, WIDTH)).astype(np.float32)
    vectors.flags.writeable = False
    return vectors, (rng.zipf(1.2, len(vectors)) % 200).astype(str)


def one_at_a_time(alignment, vectors, domains):
    aligned = np.empty_like(vectors)
    for name in np.unique(domains):
        aligned[domains == name] = alignment.maps[name](unit(torch.from_numpy(vectors[domains == name]))).numpy()
    return aligned


@pytest.mark.parametrize("block_values", [1 << 14, 1 << 24])
def test_stacks_give_each_row_what_its_own_map_gives(alignment, rows, block_values, monkeypatch):
    monkeypatch.setattr(neighbours, "CPU_BLOCK_VALUES", block_values)
    expected, (vectors, domains) = one_at_a_time(alignment, *rows), rows
    np.testing.assert_allclose(alignment.transform(vectors, domains), expected, atol=2e-6)
    groups = {name: np.flatnonzero(domains == name) for name in np.unique(domains)}
    grouped = alignment.apply(vectors, groups, np.float16)
    assert grouped.dtype == np.float16
    np.testing.assert_allclose(grouped, expected[np.concatenate(list(groups.values()))], atol=1e-3)


@pytest.mark.parametrize("sphere", [True, False])
def test_numpy_gives_what_torch_gives_and_stores_the_same_files(rows, sphere):
    maps = {str(number): dataclasses.replace(random_map(number), sphere=sphere) for number in range(9)}
    gate, shifts = 30 * maps["1"].matrix, maps["2"].matrix
    maps["4"] = dataclasses.replace(maps["4"], clusters=ClusterShifts(gate, gate[0], shifts))
    report = DomainReport(rows=1, verdict="verified", reason="", start="")
    in_torch = Alignment("auto", "0", maps, dict.fromkeys(maps, report))
    in_numpy = Alignment.from_files(*in_torch.to_files(), "numpy")
    vectors, domains = rows[0] * (1e30 if sphere else 1), np.maximum(np.arange(6_000) % 40 - 31, 0).astype(str)
    np.testing.assert_allclose(in_numpy.transform(vectors, domains), in_torch.transform(vectors, domains), atol=1e-4)
    groups = {name: np.flatnonzero(domains == name) for name in "402"}
    np.testing.assert_allclose(in_numpy.apply(vectors, groups), in_torch.apply(vectors, groups), atol=1e-4)
    assert in_numpy.to_files() == in_torch.to_files()


def test_many_small_domains_take_a_call_for_each_form_of_map(alignment, rows, monkeypatch):
    calls, apply_start = [], DomainMap.apply_start
    monkeypatch.setattr(DomainMap, "apply_start", lambda self, rows: calls.append(rows) or apply_start(self, rows))
    alignment.transform(rows[0][:1_000], (np.arange(1_000) % 200).astype(str))
    assert len(calls) == len({(number % 3, number % 7 != 1) for number in range(200)})


def test_mapping_goes_on_with_smaller_blocks_when_memory_runs_out(alignment, rows, monkeypatch, caplog):
    expected, apply_start = one_at_a_time(alignment, *rows), DomainMap.apply_start

    def with_little_memory(self, rows):
        if rows.numel() > 600 * WIDTH:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return apply_start(self, rows)

    for name in ("CPU_BLOCK_VALUES", "GPU_BLOCK_VALUES"):
        monkeypatch.setattr(neighbours, name, 1 << 18)  # 2,048 rows at first, and 512 in the second try
    monkeypatch.setattr(DomainMap, "apply_start", with_little_memory)
    np.testing.assert_allclose(alignment.transform(*rows), expected, atol=2e-6)
    assert caplog.messages == ["The GPU ran out of memory, so the work goes on with smaller blocks."]


def test_work_that_never_fits_the_gpu_ends_on_the_cpu_and_other_errors_are_raised_at_once():
    tries = []

    @retry_out_of_memory
    def work(message):
        tries.append((memory_scale(), gpu_grant() is not None))
        if gpu_grant():
            raise RuntimeError(message)

    work("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")
    with pytest.raises(RuntimeError, match="shapes"):
        work("mat1 and mat2 shapes cannot be multiplied")
    assert tries == [(1, True), (1 / 4, True), (1 / 16, True), (1, False), (1, True)]


def test_an_alignment_that_has_been_used_can_be_pickled(alignment, rows):
    aligned = alignment.transform(*rows)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(alignment)).transform(*rows), aligned)


@pytest.mark.parametrize("switch", ["medium", "high", "by backend"])
def test_the_callers_coarse_products_change_no_result_and_stay_on(alignment, rows, switch, request):
    def settings():
        return torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision

    expected = alignment.transform(*rows)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    if switch == "by backend":
        torch.backends.cuda.matmul.fp32_precision, torch.backends.mkldnn.matmul.fp32_precision = "tf32", "bf16"
    else:
        torch.set_float32_matmul_precision(switch)
    before = settings()
    np.testing.assert_array_equal(alignment.transform(*rows), expected)
    assert settings() == before
    assert switch == "by backend" or torch.get_float32_matmul_precision() == switch
