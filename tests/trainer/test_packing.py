"""Packed chats against each chat alone in one process: the loss and every gradient."""

import json
import random
import warnings
from unittest import mock

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import nn
from hyper_parallel.data.samples import Packed
from hyper_parallel.errors import UsageError
from hyper_parallel.expert_parallel.layer import Experts
from hyper_parallel.models import ModelSpec
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.runtime.process_group import current_world
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.checks import corpus_of
from hyper_parallel.trainer.parallelize import new_model
from tests import simulator
from tests.harness.links import device_of
from tests.huggingface.support import SIZES
from tests.trainer.runs import TEMPLATE, assert_same_gradients, chat, command, every_gradient, small_config

MOE = {"model": {"name": "moe", "num_experts": 4, "router_aux_loss_coef": 0}}  # that loss goes by samples
SGD_LIKE = {"eps": 1e-3, "lr_warmup_ratio": 0, "lr_decay_style": "constant", "max_grad_norm": None, "weight_decay": 0}


def chat_config(folder, *changes):
    """26 chats make 9 samples, so that the last of an epoch's three steps is mostly padding."""
    draw = random.Random(0)
    rows = [chat(*("".join(draw.choices("abcdef", k=draw.randint(1, most))) for most in (3, 4))) for _ in range(26)]
    (folder / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (folder / "t.jinja").write_text(TEMPLATE)
    data = {"train_path": str(folder / "chats.jsonl"), "chat_template_path": str(folder / "t.jinja"), "max_seq_len": 23}
    config = small_config(folder, {"data": data, "train": {"epochs": 1, "global_batch_size": 4, "optimizer": SGD_LIKE}})
    for each in changes:
        config = config.with_values(each)
    return config.with_values({"train.max_steps": 3})


def each_chat_alone(config, may_pack=True, model=None, logits=lambda output: output):
    """No packing, padding, mask or positions. Rows as `every_gradient` gives them."""
    platform, samples = hp.get_platform(), corpus_of(config, may_pack=may_pack).training
    model, size, rows = model or new_model(config), config.train.global_batch_size, []
    names, parameters = zip(*named_parameters(platform.modules, model))
    optimizer = hp.AdamW(parameters, config.train.optimizer.lr, eps=SGD_LIKE["eps"], weight_decay=0)
    for start in range(0, 3 * size, size):
        chosen = samples.chosen(np.arange(start, min(start + size, len(samples))), config.train.seed)
        chats = [run.astype(np.int64)[None] for index in chosen for run in samples.runs(index)]

        def mean_loss(chats=chats):
            total = 0
            for run in chats:
                ids, labels = np.maximum(run, ~run)[:, :-1], np.where(run < 0, -100, run)[:, 1:]
                ids, labels = (platform.memory.from_numpy(each, "cpu") for each in (ids, labels))
                total = total + platform.ops.cross_entropy(logits(model(ids)), labels)
            return total / sum(int((run >= 0).sum()) for run in chats)

        loss, grads = platform.autograd.value_and_grad(mean_loss, parameters)
        arrays = [platform.memory.to_numpy(grad).copy() for grad in grads]
        norm = np.sqrt(sum(np.square(array, dtype=np.float64).sum() for array in arrays))
        rows.append({"loss": float(loss), "grad_norm": norm, "grads": dict(zip(names, arrays))})
        optimizer.step(grads)
    return rows


def layout(**sizes):
    return {"train.accelerator": sizes}


LAYOUTS = {
    "one": (1, {"model.sliding_window": 3}),
    "fsdp": (2, {"train.gradient_checkpointing.activation_checkpoint": "selective"}),
    "ring": (3, layout(cp=3)),
    "ulysses": (2, layout(cp=2, cp_mode="ulysses")),
    "tp_gather": (4, layout(tp=2, cp=2, cp_mode="gather"), {"model.sliding_window": 3}),
    "pp": (2, layout(pp=2, pp_schedule="zero_bubble"), {"train.micro_batch_size": 1}),
    "ep_ring": (4, MOE, layout(ep=2, cp=2), {"train.gradient_checkpointing.activation_checkpoint": "full"}),
    "moe_tp_pp": (4, MOE, layout(tp=2, pp=2)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_packed_chats_train_as_each_does_alone(on_all_ranks, on_ranks, first_backend, tmp_path, backend, name):
    size, *changes = LAYOUTS[name]
    config = chat_config(tmp_path, *changes)
    samples = corpus_of(config).training
    assert samples.is_packed and len(samples) == 9
    expected = on_ranks(first_backend, 1, each_chat_alone, config)
    assert_same_gradients(on_all_ranks(backend, size, every_gradient, config), expected)


def on_the_device(config):
    hp.destroy_process_group()  # an earlier test may have opened this world's host transport
    trainer = Trainer(config)
    losses = [trainer.step()["loss"] for _ in range(2)]
    simulator.finish()
    batch = trainer.batches.at(3)
    step = simulator.measure(lambda: losses.append(trainer.gradients(batch)[0]), warm_ups=0)
    return losses, step, current_world()._transport is not None


@pytest.mark.parametrize(
    ("backend", "link", "changes", "syncs"),
    [
        ("torch", "simulated", [layout(tp=2)], 1),
        ("torch", "simulated-cuda", [layout(cp=2)], 1),
        ("torch", "simulated-cuda", [MOE, layout(ep=2)], 3),
    ],
)
def test_so_they_do_on_a_device_which_waits_no_more(pool, on_ranks, tmp_path, backend, link, changes, syncs):
    """It waits for the loss, and once in each layer of experts."""
    config = chat_config(tmp_path, *changes, {"train.micro_batch_size": None})
    expected = [row["loss"] for row in on_ranks(backend, 1, each_chat_alone, config)]
    config = config.with_values({"train.device": device_of(link, None)})
    for losses, step, opened_host_transport in pool.shared(backend, 2, link).run(on_the_device, config):
        assert losses == pytest.approx(expected, abs=1e-4)
        assert not (step.faults or step.warnings or opened_host_transport) and step.syncs.total() == syncs, step.syncs


@pytest.fixture
def chats(tmp_path):
    return chat_config(tmp_path)


@pytest.mark.ranks(2)
def test_a_rank_reads_only_its_own_samples_and_an_epoch_has_each_once(chats):
    trainer = Trainer(chats.with_values({"train.max_steps": 50}), resume=False)
    with mock.patch.object(Packed, "runs", autospec=True, side_effect=Packed.runs) as read:
        batch = trainer.batches.at(1)
    assert read.call_count == 2 and len(batch.micro_batches) == 1
    rows = trainer.run()
    assert [row["epoch"] for row in rows] == [4 / 9, 8 / 9, 1] and trainer.config.train.max_steps == 3
    assert sum(row["tokens"] for row in rows) == corpus_of(chats).training.total().labelled
    with pytest.raises(UsageError, match=r"has been through its train\.epochs 1"):
        trainer.step()
    if hp.get_rank() == 0:
        with pytest.warns(UserWarning, match="will not stop"):  # a full stop ends these turns
            command("export", chats.train.checkpoint.folder, chats.train.checkpoint.folder.with_name("out"))


@pytest.mark.ranks(1)
def test_epochs_count_samples_through_a_resume_with_another_batch_size(chats):
    config = Config.model_validate(chats.model_dump(exclude_unset=True, exclude={"train": {"max_steps"}}))
    config = config.with_values({"train.epochs": 2})
    rows = Trainer(config).run(2)
    with pytest.warns(UserWarning, match="global_batch_size from 4 to 6"):
        rows += Trainer(config.with_values({"train.global_batch_size": 6})).run()
    assert len(rows) == 4 and sum(row["tokens"] for row in rows) == 2 * corpus_of(config).training.total().labelled
    with pytest.warns(UserWarning, match="max_steps 3 ends the run after 1.33 of its 2 epochs"):
        assert Trainer(chats.with_values({"train.epochs": 2}), resume=False).config.train.max_steps == 3


@pytest.mark.ranks(1)
@pytest.mark.parametrize("packing", ["whole", "concatenate"])
def test_padding_reaches_no_expert(chats, packing):
    config = chats.with_values(MOE).with_values({"data.packing": packing, "model.num_hidden_layers": 1})
    trainer = Trainer(config, resume=False)
    batches = list(trainer.batches.once())
    with mock.patch.object(Experts, "_mix", autospec=True, side_effect=Experts._mix) as mix:
        loads = [trainer.step()["expert_load"][0] for _ in batches]
    fed, sent = sum(batch.fed for batch in batches), [call.args[1].shape[0] for call in mix.call_args_list]
    assert fed % 23 and np.sum(loads) == 2 * fed
    assert sum(count for count in sent if count > 1) == fed  # one row stands in for a micro-batch of padding alone


class Own(nn.Layer):
    def __init__(self, uses):
        super().__init__()
        init = nn.Init(0, std=0.5)
        self.uses, self.core, self.head = uses, nn.AttentionCore(), nn.Linear(8, 256, init=init / "head")
        self.embed, self.places = nn.Embedding(256, 8, init=init / "embed"), nn.Embedding(23, 8, init=init / "places")

    def forward(self, inputs, position_ids=None, mask=None):
        if position_ids is None or "position_ids" not in self.uses:
            position_ids = hp.get_platform().memory.arange(0, inputs.shape[1], "cpu").reshape((1, -1))
        hidden = (self.embed(inputs) + self.places(position_ids)).reshape((inputs.shape[0], 1, -1, 8))
        mixed = hidden + self.core(hidden, hidden, hidden, mask if "mask" in self.uses else None)
        return self.head(mixed.reshape((*inputs.shape, 8)))


class OwnSpec(ModelSpec):
    name, seeds_itself = "own", True

    def __init__(self, uses):
        self.uses = uses

    def build(self, config, part, seed):
        return Own(self.uses)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("uses", "fault"),
    [("mask position_ids", None), ("position_ids", "the one before it"), ("mask", "its place in the sample")],
)
def test_a_model_that_cannot_keep_chats_apart_gets_one_a_sample(chats, uses, fault):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        rows = every_gradient(chats, model_spec=OwnSpec(uses))
    assert_same_gradients([rows], each_chat_alone(chats, not fault, Own(uses)))
    assert any(str(fault) in str(each.message) for each in warned) == (bool(fault) and hp.get_rank() == 0)
    if fault:
        with pytest.raises(UsageError, match=f"cannot keep packed documents apart.*{fault}.*data.packing"):
            Trainer(chats.with_values({"data.packing": "whole"}), model_spec=OwnSpec(uses))


# Whether it packs, whether it needs no mask over the sample for that, and its settings.
FAMILIES = {
    "llama": (True, True, {}),
    "gemma3_text": (
        True,
        True,
        {"head_dim": 8, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": (True, True, {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "opt": (True, True, {"ffn_dim": 16, "word_embed_proj_dim": 32, "dropout": 0.0}),
    "gptj": (True, False, {"rotary_dim": 4}),
    "bloom": (False, False, {}),
    "lfm2": (False, False, {"layer_types": ["conv", "full_attention"], "initializer_range": 0.005}),
    "mamba": (False, False, {"state_size": 4}),
}


def tiny_model(family, options):
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {**SIZES, "vocab_size": 256, "initializer_range": 0.2, "bos_token_id": 0, "eos_token_id": 0}
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes | options))


def saved(config, model, folder):
    model.save_pretrained(folder := folder / f"model-{hp.get_rank()}")
    config = Config.model_validate(config.model_dump(exclude_unset=True, exclude={"model"}))
    return config.with_values({"model": {"name": "hf", "weights_path": str(folder)}})


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_models_train_on_each_chat_as_alone(chats, tmp_path, family):
    import torch

    from hyper_parallel.models.transformers.twin import LENGTH, ROWS

    packs, needs_no_mask, options = FAMILIES[family]
    config = saved(chats, model := tiny_model(family, options), tmp_path)
    attend = torch.nn.functional.scaled_dot_product_attention
    with mock.patch("torch.nn.functional.scaled_dot_product_attention", side_effect=attend) as kernel:
        rows = every_gradient(config)
    assert_same_gradients([rows], each_chat_alone(config, packs, model, lambda output: output.logits))
    if needs_no_mask:
        masks = [
            (call.args[0].shape[2], call.kwargs["attn_mask"])
            for call in kernel.call_args_list
            if call.args[0].shape[::2] != (ROWS, LENGTH)
        ]  # not the twin's
        assert masks and all(mask is None or "sliding_window" in options for _, mask in masks)
        assert np.median([length for length, _ in masks]) < 12


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize(("family", "packs"), [("llama", True), ("llama4_text", False)])
def test_16_bits_neither_hide_a_small_fault_nor_feign_one(chats, tmp_path, family, packs):
    """Llama 4 scales its queries by their place in the sample, and not by their positions."""
    options = {"floor_scale": 4, "no_rope_layers": [1, 0], "head_dim": 8, "num_local_experts": 2}
    options = {**options, "intermediate_size_mlp": 8} if family == "llama4_text" else {}
    config = saved(chats, tiny_model(family, options), tmp_path).with_values({"train.mixed_precision.enabled": True})
    trainer, dtypes = Trainer(config, resume=False), set()
    trainer.parts[0].lm_head.register_forward_hook(lambda _, __, output: dtypes.add(str(output.dtype)))
    trainer.step()
    assert trainer.batches.samples.is_packed == packs and dtypes == {"torch.bfloat16"}
