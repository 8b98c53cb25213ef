import os
from pathlib import Path

import pytest

from hyper_parallel.checkpoint import list_checkpoints
from hyper_parallel.cli import main
from hyper_parallel.errors import UsageError
from hyper_parallel.paths import local_path


@pytest.fixture(autouse=True)
def place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("UNSET", raising=False)
    for name, value in {"SCRATCH": "/big", "EMPTY": "", "BUCKET": "gs://b", "HOME": "/me", "MINE": "~/x"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("text", ["$SCRATCH/run", "${SCRATCH}/run", "%SCRATCH%/run", Path("$SCRATCH", "run")])
def test_a_variable_is_filled_in(text):
    assert local_path(text, "It") == Path("/big/run")


def test_home_is_filled_in():
    assert [local_path(text, "It") for text in ("~/x", "$MINE", "$HOME/x")] == [Path("/me/x")] * 3


@pytest.mark.parametrize("text", ["runs/a", "/a/b", "a$", "cost$5", "50%data_10%lr", "a~b", "12:30/x", "lr:0.1", "{a}"])
def test_other_names_stay(text):
    assert local_path(text, "It") == Path(text)


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["s3://b/k", "GS://b", Path("s3://b/k"), "file:///x", "hdfs:/x", "cache::s3://b", "$BUCKET/x"], "mounted"),
        (["me@host:runs", r"C:\runs", "C:/runs", r"\\server\share", "", "a\0"], "mounted"),
        (["$UNSET/run", "a/${UNSET}b", r"%UNSET%\run", "/a/$UNSET"], "UNSET, which is not set"),
        (["$EMPTY/run"], "EMPTY, which is empty"),
        (["${SCRATCH:-/x}/a", "${oc.env:SCRATCH}", "$(date)", "`pwd`/a", "{{ out }}/a", "${SCRATCH"], "fills in"),
        (["~no-such-user/run", "~runs"], "unknown user"),
    ],
)
def test_what_is_no_local_path_is_refused(texts, message):
    for text in texts:
        with pytest.raises(UsageError, match=f"^It .*{message}"):
            local_path(text, "It")


@pytest.mark.parametrize("name", ["$SCRATCH", "$UNSET", "s3:", "~runs"])
def test_a_folder_that_has_such_a_name_is_still_found(tmp_path, name):
    (tmp_path / name / "run").mkdir(parents=True)
    folder = local_path(f"{name}/run", "It")
    assert folder == tmp_path / name / "run" and local_path(folder / "step-1", "It") == folder / "step-1"


def test_such_a_folder_does_not_attract_new_runs(tmp_path):
    (tmp_path / "$SCRATCH").mkdir()
    (tmp_path / "$UNSET").mkdir()
    assert local_path("$SCRATCH/new", "It") == Path("/big/new")
    with pytest.raises(UsageError, match="not set"):
        local_path("$UNSET/new", "It")


@pytest.mark.parametrize("text", ["s3://bucket/run", "$UNSET/run"])
def test_the_trainer_and_checkpoints_make_no_such_folder(text, capsys):
    assert main(["train", "demo", f"--train.checkpoint.output_dir={text}"]) == 2
    assert f"train.checkpoint.output_dir '{text}'" in capsys.readouterr().err
    with pytest.raises(UsageError):
        list_checkpoints(text)
    assert not os.listdir()
