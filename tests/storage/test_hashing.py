"""Stored releases hold these hashes, so a string has the same one alone, among others, and in every version."""

import numpy as np
import pyarrow as pa

from ucan_dist.storage import hashing
from ucan_dist.storage.hashing import hash_strings


def test_a_string_has_the_same_hash_on_the_vectorised_path_and_off_it(monkeypatch):
    random = np.random.default_rng(0)
    lengths = [*range(70), *random.integers(70, 3_000, 20)]
    strings = pa.array(["".join(random.choice(list("ab\0é語"), length)) for length in random.permutation(lengths)])
    mixed, alone = hash_strings(strings), [hash_strings(strings[row : row + 1])[0] for row in range(len(strings))]
    monkeypatch.setattr(hashing, "_MIN_VECTORISED_ROWS", 1)
    assert hash_strings(strings).tolist() == mixed.tolist() == alone


def test_a_long_id_keeps_its_released_hash_and_takes_no_array_step_for_each_word(monkeypatch):
    steps, scramble = [], hashing.scramble
    monkeypatch.setattr(hashing, "scramble", lambda values: steps.append(len(values)) or scramble(values))
    assert hash_strings(pa.array(["x" * 1_000_003, *map(str, range(100))]))[0] == 0x9772C4C58E519D6
    assert steps == [101, 101]


def test_a_vector_has_the_same_hash_in_any_block(monkeypatch):
    vectors = np.random.default_rng(0).normal(size=(50, 7)).astype(np.float32)
    whole = hashing.hash_vectors(vectors)
    monkeypatch.setattr(hashing, "_BLOCK_VALUES", 30)
    assert hashing.hash_vectors(vectors).tolist() == whole.tolist()
    assert len(set(whole)) == len(vectors)
