"""A run of each data version so far goes on as it would have. The files in fixtures/ must never be written again.

Each was stopped after step 2. later_steps.json has what the code that saved it went on to give.
"""

import contextlib
import hashlib
import json
import os
import shutil
import warnings
from pathlib import Path

import pytest

import hyper_parallel as hp
from hyper_parallel.trainer import Config, Trainer, load_config
from hyper_parallel.trainer.checkpointer import newest_progress
from hyper_parallel.trainer.checks import with_model_shape
from tests.trainer.runs import command

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture
def folder(tmp_path, version):
    return shutil.copytree(FIXTURES / f"run-version-{version}", tmp_path / "copy")


@contextlib.contextmanager
def inside(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "This run has changed")
            yield
    finally:
        os.chdir(before)


def digest(batch):
    to_numpy = hp.get_platform().memory.to_numpy
    rows = [[to_numpy(each.input_ids).tolist(), to_numpy(each.labels).tolist()] for each in batch.micro_batches]
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("version", [1, 2])
def test_it_resumes_on_the_same_samples_however_often_it_stops(folder, version):
    """Version 1 read a README, a test split and a CSV's header, labelled otherwise, and split a declared token."""
    expected, rows = json.loads((folder / "later_steps.json").read_text()), []
    with inside(folder):
        for stop in 4, 6:
            rows += (trainer := Trainer(load_config("run.yaml"))).run(stop)
            if hp.get_world_size() == 1:
                assert [digest(trainer.batches.at(step)) for step in range(3, 7)] == expected["samples"]
    assert [row["loss"] for row in rows] == pytest.approx(expected["losses"], rel=1e-5)
    assert rows[-1]["eval_loss"] == pytest.approx(expected["eval_loss"], rel=1e-5)


@pytest.mark.ranks(1, backends=("torch",))
@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("change", ["--data.packing=whole", "--data.train_path=data/train.jsonl"])
def test_other_data_or_packing_is_read_as_a_new_run_reads_it(folder, change):
    with inside(folder):
        assert "began under an earlier release" in command("data", "run.yaml")
        with pytest.warns(UserWarning, match="This run has changed.*the training data"):
            assert Trainer(load_config("run.yaml", [change, "--data.max_seq_len=64"])).batches.samples.is_packed


@pytest.mark.parametrize(("version", "size"), [(1, 18), (2, 19)])
def test_a_vocabulary_that_came_from_the_tokenizer_stays_as_it_was(folder, size):
    with inside(folder):
        config = Config().with_values({"model.tokenizer_path": "tokenizer", "train.checkpoint.output_dir": "run"})
        assert with_model_shape(config, progress=newest_progress(config)).model.vocab_size == size


@pytest.mark.parametrize("version", [1, 2])
def test_its_export_stops_at_the_end_of_a_turn(folder):
    settings = folder / "tokenizer" / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace('"eos_token": "</s>"', '"eos_token": "<s>"'))
    command("export", folder / "run", folder / "out", "--tokenizer", folder / "tokenizer")
    assert json.loads((folder / "out" / "generation_config.json").read_text())["eos_token_id"] == [0, 1]
