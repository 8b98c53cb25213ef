import numpy as np
import pytest

from hyper_parallel.trainer.corpus import IGNORED, PackedTokens, load_samples
from hyper_parallel.trainer.data import sample_at
from tests.trainer.runs import small_config


def test_each_token_is_a_label_once():
    random = np.random.default_rng(0)
    for _ in range(200):
        tokens, length = random.integers(0, 256, random.integers(2, 40)), int(random.integers(1, 12))
        samples = PackedTokens(tokens, length)
        ids, labels = map(np.stack, zip(*(samples[i] for i in range(len(samples)))))
        counted = labels != IGNORED
        np.testing.assert_array_equal(ids[counted], tokens[:-1])
        np.testing.assert_array_equal(labels[counted], tokens[1:])
        assert counted.sum(1).tolist() == [samples.labelled(i) for i in range(len(samples))]
        assert counted.any(1).all()


def test_each_epoch_is_another_shuffle():
    first, second, reseeded = (
        [sample_at(start + i, 20, seed) for i in range(20)] for start, seed in [(0, 1), (20, 1), (0, 2)]
    )
    assert sorted(first) == sorted(second) == list(range(20))
    assert second != first != reseeded


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_encoding_and_line_ends_change_no_token(tmp_path, encoding, line_end):
    config = small_config(tmp_path)
    (tmp_path / "corpus.txt").write_bytes(f"né{line_end}b{line_end * 2}".encode(encoding))
    ids, labels = load_samples(config)[0]
    assert bytes([ids[0], *labels[labels != IGNORED]]).decode() == "né\nb\n"
