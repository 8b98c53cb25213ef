"""Any layout loads into any other, on either framework."""

import json

import numpy as np
import pytest
from safetensors import safe_open

import hyper_parallel as hp
from hyper_parallel.checkpoint import Checkpoint, CheckpointMismatchError
from tests.checkpoint.support import (
    FLOAT32,
    SHAPES,
    assert_holds,
    build,
    local_values,
    make_optimizer,
    module_at,
    parameters,
    shards,
    train,
    whole,
)
from tests.native import native

LARGE = {"wide.weight": ((40, 30011), "float32"), "deep.weight": ((3, 300, 1001), "bfloat16")}


def styles():
    return ["plain", "rows", "columns", *(["grid", "hybrid"] if hp.get_world_size() % 2 == 0 else [])]


def save_all_styles(folder):
    for style in styles():
        hp.save_checkpoint(folder / style, build(style, 1))


def load_into_all_styles(folder):
    for path in sorted(folder.iterdir()):
        for style in styles():
            hp.load_checkpoint(path, model := build(style, 2))
            assert_holds(model, 1)


@pytest.mark.parametrize(("saving", "loading"), [(1, 3), (4, 1), (3, 4), (4, 4)])
@pytest.mark.parametrize(("backend", "other"), [("torch", "mindspore"), ("mindspore", "torch")])
def test_every_layout_loads_into_every_other(pool, pytestconfig, tmp_path, backend, other, saving, loading):
    pool.shared(backend, saving).run(save_all_styles, tmp_path)
    for reader in {backend, other} & set(pytestconfig.getoption("backend") or (backend, other)):
        pool.shared(reader, loading).run(load_into_all_styles, tmp_path)


@pytest.mark.ranks(3)
def test_tensors_of_many_blocks(tmp_path):
    for saved, loaded in (("rows", "columns"), ("columns", "rows"), ("columns", "plain")):
        hp.save_checkpoint(tmp_path, build(saved, 1, LARGE))
        hp.load_checkpoint(tmp_path, model := build(loaded, 2, LARGE))
        assert_holds(model, 1, LARGE)


def bytes_read():
    with open("/proc/self/io") as file:
        return int(file.readline().split()[1])


@pytest.mark.ranks(3)
def test_a_rank_reads_only_its_part(tmp_path):
    shapes = {"weight": ((3000, 1000), "float32")}
    hp.save_checkpoint(tmp_path, build("plain", 1, shapes))
    model, before = build("rows", 2, shapes), bytes_read()
    hp.load_checkpoint(tmp_path, model)
    assert bytes_read() - before < 2.3 * 4_000_000  # its third: once to check it, and once to load it


@pytest.mark.ranks(4)
def test_replicas_are_written_once_and_in_turns(tmp_path):
    shapes = {f"layer{i}.weight": ((8, 8), "float32") for i in range(8)}
    for style, count in (("plain", 2), ("hybrid", 4)):
        hp.save_checkpoint(tmp_path / style, build(style, 1, shapes))
        with safe_open(shards(tmp_path / style)[hp.get_rank()], "numpy") as file:
            assert len(set(file.keys()) - {"rank_state"}) == count


@pytest.mark.ranks(3, backends=("torch",))
def test_the_documented_format_is_enough_to_read_it(tmp_path):
    import torch

    hp.save_checkpoint(tmp_path, build("rows", 1))
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    for name in SHAPES:
        record = manifest["tensors"][f"model/{name}"]
        partition = manifest["partitions"][record["partition"]]
        values = torch.empty(partition["shape"])
        for start, stop, holders in zip(partition["starts"], partition["stops"], partition["holders"]):
            path = tmp_path / manifest["files"][holders[record["turn"] % len(holders)]]["name"]
            with safe_open(path, "pt") as file:
                values[tuple(map(slice, start, stop))] = file.get_tensor(f"model/{name}")
        np.testing.assert_array_equal(values, whole(name, 1).astype(np.float32))


def tied(style, seed):
    model = build(style, seed, FLOAT32)
    module_at(model, ["head"]).weight = model.embed.weight
    return model


def stage_parts(seed):
    """Rank 0 has the embedding and the experts as two parts; rank 1 the block, and the tie's copy as its head."""
    if hp.get_rank() == 0:
        return [build("plain", seed, only=[name]) for name in ("embed.weight", "experts.weight")]
    part = build("plain", seed, only=["block.weight", "block.bias", "block.scale"])
    module_at(part, ["head"]).weight = build("plain", seed, only=["embed.weight"]).embed.weight
    return [part]


@pytest.mark.ranks(2)
def test_ties_and_optimizers_move_into_and_out_of_a_pipeline(tmp_path):
    model = tied("rows", 1)
    train(model, optimizer := make_optimizer("ours", model), range(2))
    hp.save_checkpoint(tmp_path / "tied", model, optimizer)
    assert Checkpoint(tmp_path / "tied").manifest.aliases == {"head.weight": "embed.weight"}

    parts = stage_parts(2)
    optimizers = [make_optimizer("ours", part) for part in parts]
    hp.load_checkpoint(tmp_path / "tied", parts, optimizers)
    hp.save_checkpoint(tmp_path / "stages", parts, optimizers)
    assert Checkpoint(tmp_path / "stages").manifest.aliases == {}

    again = tied("rows", 3)
    hp.load_checkpoint(tmp_path / "stages", again, resumed := make_optimizer("ours", again))
    assert again.head.weight is again.embed.weight
    train(model, optimizer, [2])
    train(again, resumed, [2])
    np.testing.assert_equal(local_values(again), local_values(model))


@pytest.mark.ranks(2)
def test_two_parts_of_one_rank_may_each_have_a_copy_of_a_weight(tmp_path):
    def copies(seed):
        return [build("rows", seed, only=["embed.weight"]), build("rows", seed)]

    hp.save_checkpoint(tmp_path, copies(1))
    hp.load_checkpoint(tmp_path, parts := copies(2))
    for part in parts:
        assert_holds(part, 1)


@pytest.mark.ranks(2)
def test_different_weights_do_not_load_into_a_tie(tmp_path):
    hp.save_checkpoint(tmp_path, build("rows", 1, {**FLOAT32, "head.weight": FLOAT32["embed.weight"]}))
    with pytest.raises(CheckpointMismatchError, match=r"ties embed\.weight and head\.weight"):
        hp.load_checkpoint(tmp_path, model := tied("rows", 2))
    assert_holds(model, 2)


@pytest.mark.ranks(2)
def test_stages_that_reuse_a_name_are_refused(tmp_path):
    rank = hp.get_rank()
    with pytest.raises(ValueError, match="Ranks 0 and 1 hold different values under the same name"):
        hp.save_checkpoint(tmp_path / "a", build("plain", rank))
    with pytest.raises(ValueError, match=r"\(3,\) on rank 0 but float32 \(4,\) on rank 1"):
        hp.save_checkpoint(tmp_path / "a", build("plain", 1, {"weight": ((3 + rank,), "float32")}))
    with pytest.raises(ValueError, match="Two different tensors are named"):
        hp.save_checkpoint(tmp_path / "a", [build("plain", 1), build("plain", 2)])
    assert not (tmp_path / "a").exists()
    hp.save_checkpoint(tmp_path / "a", {f"stage{rank}": build("plain", rank)})
    hp.load_checkpoint(tmp_path / "a", model := build("rows", 5), rename="stage1.{}".format, strict=False)
    assert_holds(model, 1)


@pytest.mark.ranks(2)
def test_a_shard_that_no_rank_passes_is_refused(tmp_path):
    parts = [build("rows", 1, only=[name]) for name in ("embed.weight", "block.weight")]
    with pytest.raises(ValueError, match=r"block\.weight leave gaps"):
        hp.save_checkpoint(tmp_path, parts[: 1 + hp.get_rank()])


@pytest.mark.ranks(1, 2)
def test_buffers(tmp_path, platform):
    def with_buffers(value):
        model = build("rows", 1)
        model.register_buffer("count", platform.memory.from_numpy(np.array(value + hp.get_rank()), "cpu"))
        model.register_buffer("mask", platform.memory.from_numpy(np.array([True, value > 5]), "cpu"))
        model.register_buffer("none", platform.memory.zeros((0, 3), "float32", "cpu"))
        model.register_buffer("cache", platform.memory.from_numpy(np.array([value]), "cpu"), persistent=False)
        return model

    hp.save_checkpoint(tmp_path, with_buffers(7))
    hp.load_checkpoint(tmp_path, model := with_buffers(0))
    found = [platform.memory.to_numpy(getattr(model, name)).tolist() for name in ("count", "mask", "cache")]
    assert found == [7, [True, True], [0]]


@pytest.mark.ranks(2)
def test_all_differences_are_listed_before_anything_changes(tmp_path):
    hp.save_checkpoint(tmp_path, build("rows", 1))
    shapes = {**FLOAT32, "block.weight": ((5, 7), "float32"), "new.weight": ((2,), "float32")}
    with pytest.raises(CheckpointMismatchError) as raised:
        hp.load_checkpoint(tmp_path, model := build("rows", 2, shapes))
    assert "Missing from it (1):\n  new.weight\nExtra in it (1):\n  narrow.weight" in str(raised.value)
    assert "block.weight is (7, 5) in the checkpoint but (5, 7) in the model" in str(raised.value)
    with pytest.raises(CheckpointMismatchError, match=r"block\.weight is"):
        hp.load_checkpoint(tmp_path, model, strict=False)
    assert_holds(model, 2, shapes)

    model = build("rows", 2, {**FLOAT32, "new.weight": ((2,), "float32")})
    result = hp.load_checkpoint(tmp_path, model, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["new.weight"], ["narrow.weight"])
    del model.new
    assert_holds(model, 1)


@pytest.mark.ranks(1)
def test_floats_convert(tmp_path):
    hp.save_checkpoint(tmp_path, build("plain", 1))
    hp.load_checkpoint(tmp_path, model := build("plain", 2, {n: (s, "float32") for n, (s, _) in SHAPES.items()}))
    np.testing.assert_array_equal(local_values(model)["narrow.weight"], whole("narrow.weight", 1).astype(np.float32))


def native_layers():
    if hp.get_platform().name == "torch":
        from torch import nn

        return nn.Sequential(nn.Embedding(5, 4), nn.LayerNorm(4), nn.Linear(4, 3))
    from mindspore import nn

    return nn.SequentialCell(nn.Embedding(5, 4), nn.LayerNorm((4,)), nn.Dense(4, 3))


@pytest.mark.ranks(1)
def test_native_layers_have_portable_names_and_may_be_deferred(tmp_path, platform):
    hp.save_checkpoint(tmp_path, model := native_layers())
    assert set(Checkpoint(tmp_path).shapes) == {"0.weight", "1.weight", "1.bias", "2.weight", "2.bias"}
    with platform.modules.deferred_parameters():
        empty = native_layers()
    with pytest.raises(ValueError, match="materialize"):
        hp.save_checkpoint(tmp_path, empty)
    before = parameters(empty)
    hp.load_checkpoint(tmp_path, empty)
    assert all(parameter is before[name] for name, parameter in parameters(empty).items())
    np.testing.assert_equal(local_values(empty), local_values(model))


@pytest.mark.ranks(1, backends=("torch",))
def test_strided_weights(tmp_path):
    import torch

    saved, loaded = (torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last) for _ in range(2))
    hp.save_checkpoint(tmp_path, saved)
    hp.load_checkpoint(tmp_path, loaded)
    assert torch.equal(loaded.weight, saved.weight)


@pytest.mark.ranks(1)
def test_a_batch_norm_loads_with_or_without_a_count_of_batches(platform, device, tmp_path):
    def norm(counts):
        module = native(platform).batch_norm(3)
        module._buffers.pop("num_batches_tracked", None)
        if counts:
            module.register_buffer("num_batches_tracked", platform.memory.zeros((), "int64", "cpu"))
        return module

    for counts in (False, True):
        hp.save_checkpoint(tmp_path / "norm", norm(counts))
        result = hp.load_checkpoint(tmp_path / "norm", norm(not counts))
        assert not result.missing_keys and not result.unexpected_keys
