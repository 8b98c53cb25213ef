"""`train.compile`: the same gradients, from graphs that all layers and all batches share."""

import types

import pytest

from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.trainer import Trainer
from tests.trainer.runs import assert_same_gradients, every_gradient, refusal
from tests.trainer.test_savings import AXIS, RECOMPUTE, packed_config

pytestmark = pytest.mark.slow
COMPILED = {"train.compile": True, "train.compile_backend": "aot_eager"}


def gradients_and_graphs(config):
    """And how many graphs there are after the first layer's first forward, and at the end."""
    import torch
    from torch._dynamo.utils import counters

    torch.compiler.reset()
    counters.clear()
    early = []

    def note(module, *_):
        if type(module).__name__.endswith("DecoderLayer"):
            early.append(counters["stats"]["unique_graphs"])

    with (
        torch.nn.modules.module.register_module_forward_hook(note),
        torch._dynamo.config.patch(fail_on_recompile_limit_hit=True),
    ):
        rows = every_gradient(config)
    return rows, next(filter(None, early)), counters["stats"]["unique_graphs"]


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama", {RECOMPUTE("activation_checkpoint"): "selective"}),
        ("llama", {AXIS("tp"): 2, RECOMPUTE("activation_checkpoint"): "full"}),
        ("hf", {AXIS("tp"): 2, RECOMPUTE("layers"): 1}),
    ],
    ids=["selective", "tp", "hf"],
)
def test_each_block_is_compiled_once(on_all_ranks, tmp_path, name, changes):
    config = packed_config(tmp_path, {"model.num_hidden_layers": 3})
    if name == "hf":
        config = as_hf(on_all_ranks, config, tmp_path)
    (expected,) = on_all_ranks("torch", 1, every_gradient, config)
    results = on_all_ranks("torch", 2, gradients_and_graphs, config.with_values(changes | COMPILED))
    assert_same_gradients([rows for rows, *_ in results], expected)
    assert all(early == late for _, early, late in results)


def as_hf(on_all_ranks, config, folder):
    on_all_ranks("torch", 1, save_tiny, folder / "base")
    model = {"name": "hf", "weights_path": str(folder / "base")}
    return type(config).model_validate(config.model_dump(exclude_unset=True) | {"model": model})


def save_tiny(folder):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 22, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=3, initializer_range=0.1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_what_cannot_be_compiled_is_named(backend, on_all_ranks, tmp_path):
    config = packed_config(tmp_path, COMPILED | {"train.compile_backend": "fastest"})
    words = {"torch": "has no backend 'fastest'", "mindspore": "Set train.compile to false"}[backend]
    assert words in on_all_ranks(backend, 1, refusal, config)[0]


class Patched(LlamaSpec):
    name = "patched"

    def build(self, config, part, seed):
        model = super().build(config, part, seed)
        for layer in self.blocks(model):
            layer.forward = types.MethodType(lambda self, hidden, *_: hidden + self.mlp(hidden), layer)
        return model


def patched_losses(config):
    def first_loss(config):
        return Trainer(config.with_values({"train.audit": False}), model_spec=Patched()).step()["loss"]

    with pytest.warns(UserWarning, match="has a forward set on the object"):
        return first_loss(config), first_loss(config.with_values(COMPILED))


def test_a_forward_that_was_set_on_a_layer_still_runs(on_all_ranks, tmp_path):
    ((plain, compiled),) = on_all_ranks("torch", 1, patched_losses, packed_config(tmp_path))
    assert compiled == pytest.approx(plain, 1e-6)


def own_losses(config):
    import torch

    ids, model = torch.arange(12).view(2, 6), Trainer(config).parts[0]
    with torch.no_grad():
        output = model(ids, labels=ids)
    return float(output.loss), float(torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, ids[:, 1:]))


@pytest.mark.parametrize("axis", ["dp_shard", "tp", "cp"])
def test_the_trainers_transformers_model_still_gives_its_own_loss(on_all_ranks, tmp_path, axis):
    config = as_hf(on_all_ranks, packed_config(tmp_path, {AXIS(axis): 2}), tmp_path)
    assert all(own == pytest.approx(wanted, 1e-5) for own, wanted in on_all_ranks("torch", 2, own_losses, config))


def hooked_widths(config):
    trainer, seen = Trainer(config), set()
    trainer.parts[0].register_forward_hook(lambda module, inputs, output: seen.add(output.logits.shape[-1]))
    trainer.step()
    return seen


def test_a_hook_on_pefts_wrapper_gets_logits(on_all_ranks, tmp_path):
    config = as_hf(on_all_ranks, packed_config(tmp_path), tmp_path).with_values({"model.lora.r": 2})
    assert on_all_ranks("torch", 1, hooked_widths, config) == [{256}]
