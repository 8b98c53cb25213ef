"""One host may take much longer over its data than the others."""

import contextlib
import fcntl
import io
import os
import threading

import pytest

import hyper_parallel as hp
from hyper_parallel.data import sources, streams
from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Trainer
from hyper_parallel.trainer.checks import corpus_of
from tests.trainer.runs import command, small_config

TIMEOUT = 5


@pytest.fixture
def config(tmp_path):
    return small_config(tmp_path, {"train.max_steps": 1})


@pytest.mark.ranks(2, backends=("torch",), joined=False)
def test_a_host_that_is_still_tokenizing_shows_progress_and_is_waited_for(config, tmp_path):
    rank = os.environ["RANK"]
    config = config.with_values({"data.cache_dir": str(cache := tmp_path / f"cache-{rank}")})
    (file := tmp_path / f"run-{rank}.yaml").write_text(config.model_dump_json(exclude_unset=True))
    corpus_of(config)
    if rank == "0":
        next(cache.glob("*.tokens")).unlink()
        fcntl.flock(lock := next(cache.glob("*.lock")).open(), fcntl.LOCK_EX)  # as another rank of its host would
        threading.Timer(TIMEOUT + 2, lock.close).start()
    os.environ["HYPER_PARALLEL_TIMEOUT"] = str(TIMEOUT)
    streams._FIRST_REPORT = sources._LARGE = 0  # these ranks are not used again
    with contextlib.redirect_stderr(io.StringIO()) as said:
        command("train", file)
    assert ("Tokenizing data.train_path: 1 documents" in said.getvalue()) == (rank == "0")
    assert (tmp_path / "run" / "step-00000001").exists()


@pytest.mark.ranks(3, backends=("torch",))
def test_data_that_one_host_lacks_is_named_on_all(config):
    with pytest.raises(UsageError, match=r"'absent\.txt' does not exist" + r".*\(on rank 1\)" * (hp.get_rank() != 1)):
        Trainer(config.with_values({"data.train_path": "absent.txt"}) if hp.get_rank() == 1 else config)
