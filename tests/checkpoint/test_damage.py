"""Damage is detected and named, on all ranks, before anything is changed."""

import io
import json
import random
import shutil
from unittest import mock

import pytest

import hyper_parallel as hp
from hyper_parallel.checkpoint import (
    Checkpoint,
    DamagedCheckpointError,
    list_checkpoints,
    prune_checkpoints,
    remove_checkpoint,
)
from tests.checkpoint.support import assert_holds, build, edit_manifest, flip, on_first, shards
from tests.checkpoint.test_fixture import FIXTURES


@pytest.fixture
def saved(tmp_path):
    return shutil.copytree(FIXTURES / "version-1", tmp_path / "saved")


def flip_weight(folder):
    from hyper_parallel.checkpoint.tensor_file import TensorFile

    flip(shards(folder)[1], TensorFile(shards(folder)[1]).tensors["model/block.weight"].offset + 3)


def truncate(path, size):
    path.write_bytes(path.read_bytes()[:size])


@pytest.mark.ranks(2)
def test_damage_is_named(tmp_path):
    other = tmp_path / "other"
    hp.save_checkpoint(other, build("rows", 1))
    cases = [
        (flip_weight, r"00001\.safetensors is corrupt: bytes \d+ to \d+, in 'model/block\.weight'.*on rank 1"),
        (lambda f: truncate(shards(f)[1], -1), r"00001\.safetensors is truncated"),
        (lambda f: truncate(shards(f)[0], 0), r"00000\.safetensors is truncated"),
        (lambda f: shards(f)[1].unlink(), r"00001\.safetensors is missing"),
        (lambda f: shutil.copy(shards(other)[1], shards(f)[1]), r"00001\.safetensors is from a different save"),
        (lambda f: shutil.copy(other / "manifest.json", f), "shards of a different save"),
        (lambda f: shutil.copy(*shards(f)), r"00001\.safetensors is corrupt"),
        (lambda f: truncate(f / "manifest.json", 100), r"manifest\.json is truncated"),
        (lambda f: truncate(f / "manifest.json", 0), r"manifest\.json is truncated"),
        (lambda f: (f / "manifest.json").unlink(), "its save did not finish"),
    ]
    for damage, message in cases:
        hp.save_checkpoint(folder := tmp_path / "damaged", build("rows", 1))  # which replaces a damaged one too
        assert len(list(folder.iterdir())) == 3
        on_first(lambda: damage(folder))  # noqa: B023
        with pytest.raises(DamagedCheckpointError, match=message):
            hp.load_checkpoint(folder, model := build("rows", 2))
        assert_holds(model, 2)


def test_no_flipped_bit_goes_unnoticed(saved):
    generator, original = random.Random(0), Checkpoint(saved).manifest.model_dump()
    for path in sorted(saved.iterdir()):
        whole = path.read_bytes()
        for offset in [*range(70), *generator.sample(range(len(whole)), 150)]:
            path.write_bytes(
                whole[:offset] + bytes([whole[offset] ^ 1 << generator.randrange(8)]) + whole[offset + 1 :]
            )
            try:
                Checkpoint(saved).verify()
            except hp.CheckpointError as error:
                assert path.name in str(error)
            else:  # such as "1E-08" for "1e-08"
                assert path.name == "manifest.json" and Checkpoint(saved).manifest.model_dump() == original
        path.write_bytes(whole)


@pytest.mark.parametrize("name", ["../{}", "{outside}/{}", "inner/../../{}", "..", ""])
def test_a_manifest_cannot_point_outside(saved, tmp_path, name):
    moved = shards(saved)[0].rename(tmp_path / shards(saved)[0].name)
    edit_manifest(saved, lambda content: content["files"][0].update(name=name.format(moved.name, outside=tmp_path)))
    with pytest.raises(DamagedCheckpointError, match="outside the folder"):
        Checkpoint(saved)
    remove_checkpoint(saved)
    assert moved.exists()


def test_nor_can_a_link(saved, tmp_path):
    shard = shards(saved)[0]
    shard.symlink_to(shard.rename(tmp_path / "elsewhere"))
    with pytest.raises(DamagedCheckpointError, match="link to outside"):
        Checkpoint(saved).verify()


@pytest.mark.parametrize(
    "change",
    [
        lambda content: content["partitions"][0]["stops"][0].__setitem__(0, 7),
        lambda content: content["partitions"][0].update(shape=[1 << 70, 6]),
        lambda content: content["partitions"][0].update(holders=[[0], [2]]),
        lambda content: content["partitions"][0].update(holders=[[0]]),
        lambda content: content["tensors"]["model/embed.weight"].update(dtype="object"),
        lambda content: content["tensors"].pop("optimizer/embed.weight/exp_avg"),
        lambda content: content.update(extra={"$": "eval", "value": "1"}),
        lambda content: content.update(version="1"),
        lambda content: content.pop("files"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused(saved, change):
    edit_manifest(saved, change)
    with pytest.raises(DamagedCheckpointError, match=r"manifest\.json is corrupt"):
        Checkpoint(saved)


@pytest.mark.ranks(2)
def test_a_newer_version_is_refused_and_left_alone(tmp_path):
    hp.save_checkpoint(folder := tmp_path / "step-1", model := build("rows", 1))
    on_first(lambda: edit_manifest(folder, lambda content: content.update(version=3, tensors="all new")))
    for attempt in (
        lambda: hp.load_checkpoint(folder, model),
        lambda: hp.save_checkpoint(folder, model),
        lambda: hp.latest_checkpoint(tmp_path),
        lambda: remove_checkpoint(folder),
    ):
        with pytest.raises(hp.CheckpointError, match=r"version 3, from a newer hyper_parallel.*Upgrade"):
            attempt()
    assert len(shards(folder)) == 2


@pytest.mark.ranks(2)
def test_the_latest_whole_checkpoint_is_found(tmp_path):
    import warnings

    assert hp.latest_checkpoint(tmp_path / "absent") is None
    for step in (1000, 100, 9, 10):
        hp.save_checkpoint(tmp_path / f"step-{step}", build("rows", 1), extra=step)
    assert hp.latest_checkpoint(tmp_path).extra == 1000
    on_first(lambda: (flip_weight(tmp_path / "step-100"), (tmp_path / "step-1000/manifest.json").unlink()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert hp.latest_checkpoint(tmp_path, "step-*").extra == 10
    passed = [str(warning.message).split(".")[0].split()[-1] for warning in caught]
    assert passed == (["step-1000", "step-100"] if hp.get_rank() == 0 else [])


@pytest.mark.ranks(2)
def test_checkpoints_of_which_none_can_be_read_are_an_error(tmp_path):
    import warnings

    def link_to_nothing(folder):
        shutil.rmtree(folder)
        folder.symlink_to("absent")

    cases = [
        (flip_weight, "do not match their checksum"),
        (lambda f: shards(f)[1].unlink(), "is missing"),
        (lambda f: truncate(f / "manifest.json", 0), "is truncated"),
        (lambda f: (f / "manifest.json").unlink(), "has no manifest"),
        (link_to_nothing, "link to nothing"),
        (lambda f: [p.unlink() for p in list(f.iterdir())], "none of a checkpoint's files"),
        (lambda f: [p.rename(f"{p}.gz") for p in list(f.iterdir())], "none of a checkpoint's files"),
        (lambda f: [p.unlink() for p in shards(f)] + [truncate(f / "manifest.json", 0)], "none of a checkpoint's"),
    ]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for number, (damage, message) in enumerate(cases):
            hp.save_checkpoint(folder := tmp_path / str(number) / "step-00000001", build("rows", 1))
            on_first(lambda: damage(folder))  # noqa: B023
            with pytest.raises(DamagedCheckpointError, match=f"none can be read.*{message}"):
                hp.latest_checkpoint(folder.parent, "step-*")


def test_pruning_opens_no_shard(saved, tmp_path):
    for step in range(3):
        shutil.copytree(saved, tmp_path / "run" / f"step-{step}")
    with mock.patch("io.open", wraps=io.open) as opened:
        assert prune_checkpoints(tmp_path / "run", 2) == [tmp_path / "run" / "step-0"]
    assert {call.args[0].name for call in opened.call_args_list} == {"manifest.json"}


def test_pruning_removes_only_our_own(saved, tmp_path):
    run = tmp_path / "run"
    for name in ("step-1", "step-2", "step-3", "step-4", "step-5", "step-6", "best"):
        shutil.copytree(saved, run / name)
    (run / "step-1/notes.txt").write_text("mine")
    (run / "step-2/manifest.json").unlink()
    truncate(shards(run / "step-4")[0], 50)
    (run / "step-0").mkdir()
    (run / "step-0/manifest.json").write_text(json.dumps({"name": "someone else's"}))
    (run / "step-00").symlink_to(saved)
    assert [path.name for path in list_checkpoints(run)] == ["best", "step-00", *(f"step-{i}" for i in range(1, 7))]
    assert prune_checkpoints(run, 2, "step-*", newest=run / "step-5") == [run / "step-1", run / "step-2"]
    assert [path.name for path in (run / "step-1").iterdir()] == ["notes.txt"] and not (run / "step-2").exists()
    for path in (run / "step-0", run / "step-00", run):
        with pytest.raises(FileNotFoundError, match="nothing was removed"):
            remove_checkpoint(path)
    with pytest.raises(ValueError, match="keep must be"):
        prune_checkpoints(run, 0)
    Checkpoint(saved).verify()


@pytest.mark.ranks(2)
def test_bad_arguments_fail_on_all_ranks(tmp_path):
    model, rank = build("rows", 1), hp.get_rank()
    on_first(lambda: ((tmp_path / "manifest.json").write_text("{}"), (tmp_path / "file").touch()))
    loop = []
    loop.append(loop)
    for error, message, attempt in [
        (TypeError, "first argument is the checkpoint's folder", lambda: hp.save_checkpoint(model, tmp_path)),
        (TypeError, "not dict|not int", lambda: hp.save_checkpoint(tmp_path / "a", {"weight": 1})),
        (
            TypeError,
            r"extra\['a'\] is a set.*on rank 1",
            lambda: hp.save_checkpoint("a", model, extra={"a": rank and {1}}),
        ),
        (TypeError, "function of the step", lambda: hp.save_checkpoint(tmp_path / "a", model, scheduler=abs)),
        (ValueError, "contains itself", lambda: hp.save_checkpoint(tmp_path / "a", model, extra=loop)),
        (ValueError, "mounted file system", lambda: hp.save_checkpoint("s3://bucket/a", model)),
        (FileExistsError, "is a file", lambda: hp.save_checkpoint(tmp_path / "file", model)),
        (FileExistsError, "not from save_checkpoint", lambda: hp.save_checkpoint(tmp_path, model)),
        (FileNotFoundError, "no checkpoint", lambda: hp.load_checkpoint(tmp_path / "absent", model)),
        (FileNotFoundError, "no checkpoint", lambda: hp.load_checkpoint(tmp_path, model)),
        (hp.CheckpointError, "same folder", lambda: hp.save_checkpoint(tmp_path / f"own{rank}", model)),
    ]:
        with pytest.raises(error, match=message):
            attempt()
    hp.barrier()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "manifest.json"]


@pytest.mark.ranks(2, fresh=True)
def test_saving_on_one_rank_alone_is_named(tmp_path):
    model = build("plain", 1)
    with pytest.raises(hp.RankDivergenceError, match="saving a checkpoint"):
        hp.barrier() if hp.get_rank() else hp.save_checkpoint(tmp_path, model)
