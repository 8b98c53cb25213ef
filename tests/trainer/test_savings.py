"""What the trainer does for speed and memory leaves the gradients alone: the fused loss, the budget and the balance."""

from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.cli import main
from hyper_parallel.core.wrap import WrapSlot, wrappers_of
from hyper_parallel.data.balance import dealt
from hyper_parallel.errors import UsageError
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.tensor_parallel.fused_loss import HeadInputs
from hyper_parallel.trainer import Trainer
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.memory.budget import USABLE, recomputed_layers, share_of
from hyper_parallel.trainer.memory.estimate import memory_of
from tests.tensor_parallel.test_fused_loss import small_tiles
from tests.trainer.runs import assert_same_gradients, every_gradient, small_config

AXIS, RECOMPUTE = "train.accelerator.{}".format, "train.gradient_checkpointing.{}".format


def packed_config(folder, changes=None):
    """Documents of many lengths, so that rows differ in their work and have positions without a label."""
    lengths = np.random.default_rng(0).choice([2, 3, 4, 9, 13], 60)
    (folder / "texts.jsonl").write_text("".join(f'{{"text": "{"abcdefghijklmn"[-n:]}"}}\n' for n in lengths))
    settings = {"data.train_path": str(folder / "texts.jsonl"), "data.packing": "whole", "train.max_steps": 3}
    settings["train.optimizer.eps"] = 1e-5  # or Adam makes whole steps of the rounding in gradients that are nearly 0
    return small_config(folder, settings | (changes or {}))


def tiled_gradients(config):
    with small_tiles(48), mock.patch.object(HeadInputs, "loss", autospec=True, side_effect=HeadInputs.loss) as fused:
        rows = every_gradient(config)
    assert fused.called == config.train.fused_loss or hp.get_rank() == 0  # which may be a first stage
    return rows


@pytest.mark.parametrize(
    "changes",
    [
        {AXIS("tp"): 2, "model.tie_word_embeddings": True},
        {AXIS("pp"): 2, AXIS("pp_schedule"): "zero_bubble", "model.tie_word_embeddings": True},
        {RECOMPUTE("layers"): 1, "model.hidden_dropout": 0.1},
        {AXIS("cp"): 2, "train.fused_loss": False},
    ],
    ids=["tp", "pp", "one layer recomputed", "not fused"],
)
def test_the_gradients_are_those_of_the_plain_run(backend, on_all_ranks, plainly, tmp_path, changes):
    config = packed_config(tmp_path, changes)
    assert_same_gradients(on_all_ranks(backend, 2, tiled_gradients, config), plainly(config))


def outputs_and_losses(config):
    trainer, seen = Trainer(config), []
    model, batch, loss = trainer.parts[0], trainer.batches.at(1), trainer._objective.loss
    trainer._objective.loss = lambda output, *rest: seen.append(isinstance(output, HeadInputs)) or loss(output, *rest)
    results = [(trainer.gradients(batch)[0], seen[-1])]
    assert model(batch.micro_batches[0].input_ids).shape == (2, 14, 256)
    for module in model, model.lm_head:
        handle = module.register_forward_hook(lambda module, inputs, logits: logits * 0)
        results.append((trainer.gradients(batch)[0], seen[-1]))
        handle.remove()
    return results


def test_whoever_looks_at_the_logits_still_gets_them(backend, on_all_ranks, tmp_path):
    ((_, is_fused), *hooked) = on_all_ranks(backend, 1, outputs_and_losses, packed_config(tmp_path))[0]
    assert is_fused and hooked == [(pytest.approx(np.log(256), 1e-5), False)] * 2


def test_rows_are_dealt_once_each_and_evenly():
    draw = np.random.default_rng(0)
    for _ in range(200):
        ranks, together, turns = draw.integers(1, 6, 3)
        work = draw.integers(1000, size=ranks * together * turns)
        order = dealt(work, ranks, together)
        assert sorted(order) == list(range(len(work)))
        groups = order.reshape(ranks, turns, together)
        assert (groups == groups[..., :1] // together * together + np.arange(together)).all()
        each = work[groups].sum(2)
        assert np.ptp(each.sum(1)) <= np.ptp(each) and (each[:, :-1].min(0) >= each[:, 1:].max(0)).all()


def longest_waits(config):
    """For each micro-batch of some steps, the attention of this rank, with and without the balance."""
    batches = Trainer(config).batches
    return [
        [
            sum(n * n for row in micro.extras["mask"].document_lengths for n in [*row, 14 - sum(row)])
            for step in range(1, 6)
            for micro in each.at(step).micro_batches
        ]
        for each in (batches, replace(batches, balance=None))
    ]


def test_the_trainer_balances_packed_rows(backend, on_all_ranks, tmp_path):
    config = packed_config(tmp_path, {"train.fused_loss": False})
    work = np.array(on_all_ranks(backend, 2, longest_waits, config))
    balanced, plain = work.max(0).sum(1)
    assert work[:, 0].sum() == work[:, 1].sum() and balanced < plain


LARGE = {"model.num_hidden_layers": 9, "model.hidden_size": 256, "data.max_seq_len": 512, "train.micro_batch_size": 2}


@pytest.mark.parametrize("mode", ["off", "selective"])
@pytest.mark.parametrize("pp", [1, 2])
def test_a_budget_takes_the_fewest_layers_that_fit(tmp_path, mode, pp):
    base = small_config(tmp_path, LARGE | {RECOMPUTE("activation_checkpoint"): mode, AXIS("pp"): pp})
    spec, base = hp.models.get_model_spec("llama"), checked(base, 2)

    def peak(count, rank):
        return memory_of(share_of(base.with_values({RECOMPUTE("layers"): count}), "nccl", rank, None)).peak / USABLE

    least, most = max(min(peak(count, rank) for count in range(10)) for rank in range(pp)), peak(0, 0)
    chosen = set()
    for budget in np.linspace(least + 1, most + 1, 12).astype(int).tolist():
        for rank in range(pp):
            count = recomputed_layers(base.with_values({RECOMPUTE("memory_budget"): budget}), spec, "nccl", rank)
            assert peak(count, rank) <= budget and all(peak(fewer, rank) > budget for fewer in range(count))
            chosen.add(count)
    assert 0 in chosen and len(chosen) > 3
    with pytest.raises(UsageError, match=r"is 1\.0 MiB, but .* needs \d+\.\d MiB"):
        recomputed_layers(base.with_values({RECOMPUTE("memory_budget"): "1MiB"}), spec, "nccl", pp - 1)


def recomputed_names(config):
    trainer = Trainer(config)
    trainer.step()
    named = named_modules(hp.get_platform().modules, trainer.parts[0])
    return [name for name, module in named if wrappers_of(module, WrapSlot.RECOMPUTE)]


def test_the_trainer_recomputes_the_layers_that_its_budget_asks_for(backend, on_all_ranks, tmp_path):
    config = small_config(tmp_path, {"model.num_hidden_layers": 4})
    two = share_of(checked(config.with_values({RECOMPUTE("layers"): 2}), 1), "shm", 0, None)
    config = config.with_values({RECOMPUTE("memory_budget"): int(memory_of(two).peak / USABLE) + 1})
    assert on_all_ranks(backend, 1, recomputed_names, config) == [["model.layers.0", "model.layers.1"]]
    with pytest.raises(ValueError, match="Leave one of the two out"):
        config.with_values({RECOMPUTE("layers"): 2})


def test_a_budget_is_read_as_people_type_it(tmp_path):
    config, key = small_config(tmp_path), RECOMPUTE("memory_budget")
    sizes = {"60GiB": 60 << 30, "60 GB": 60e9, "60G": 60e9, "60Gi": 60 << 30, "1.5gib": 3 << 29, "6e10": 6e10, 6e9: 6e9}
    assert {size: config.with_values({key: size}).train.gradient_checkpointing.memory_budget for size in sizes} == sizes
    for size in 60, "60", 0.9, True, "90%", "1,5GiB", "60GiB - 2GiB", "-1GB", "0GB", "60 Gbit":
        with pytest.raises(ValueError, match="is not a size with its unit"):
            config.with_values({key: size})


def loss_without_labels(config):
    trainer = Trainer(config)
    batch = trainer.batches.at(1)
    masked = [replace(each, labels=each.labels * 0 - 100) for each in batch.micro_batches]
    return trainer.gradients(replace(batch, micro_batches=masked))[0]


def test_labels_that_were_replaced_are_those_that_count(backend, on_all_ranks, tmp_path):
    assert on_all_ranks(backend, 1, loss_without_labels, small_config(tmp_path)) == [0]


def test_plan_refuses_a_budget_that_the_run_would(tmp_path, capsys):
    (path := tmp_path / "run.yaml").write_text("train: {gradient_checkpointing: {memory_budget: 100KB}}")
    assert main(["plan", str(path), "--world-size", "2"]) and "however many layers" in capsys.readouterr().err
