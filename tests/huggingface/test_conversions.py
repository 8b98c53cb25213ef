"""Loading and export follow transformers' renaming and fusing, in any layout, and read only what they need."""

import copy
import itertools
import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.errors import CheckpointMismatchError, UsageError
from hyper_parallel.models.generation import Sampling, generate
from hyper_parallel.models.huggingface import private
from hyper_parallel.models.huggingface.architecture import decoder_layers
from hyper_parallel.models.huggingface.tracing import traced, view_of
from hyper_parallel.models.huggingface.views import View
from tests.checkpoint.support import on_first
from tests.families.tiny import config_of, model_of
from tests.huggingface.support import IDS, reference_logits

pytestmark = pytest.mark.slow
# Stacked and joined experts, a renamed head, split projections, interleaving, a float in the config, two ties.
FAMILIES = ("mixtral", "gpt_neox", "hrm_text", "inkling_text", "mamba2", "bert")


def stored(folder):
    return {key: value for path in folder.glob("*.safetensors") for key, value in load_file(path).items()}


def empty(config):
    import transformers

    with hp.init_empty_weights():
        return transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config))


def assert_holds(model, expected):
    for name, weight in model.named_parameters():
        np.testing.assert_array_equal(
            hp.full_tensor(weight).detach().cpu(), expected.get_parameter(name).detach(), name
        )


def assert_same_files(folder, expected):
    found, wanted = stored(folder), stored(expected)
    assert found.keys() == wanted.keys()
    for key in wanted:
        np.testing.assert_array_equal(found[key], wanted[key], key)


def cut_along(dim, weight):
    return hp.Shard(dim) if dim < weight.ndim and weight.shape[dim] % 2 == 0 else None


@pytest.mark.ranks(2, backends=("torch",))
def test_shards_on_any_dim_load_and_export_what_transformers_saves(tmp_path):
    for family in FAMILIES:
        plain, folder = model_of(family).eval(), tmp_path / family
        on_first(lambda: plain.save_pretrained(folder, max_shard_size="30KB"))  # noqa: B023
        for dim in range(3 if family in ("mixtral", "inkling_text") else 1):
            model = hp.fully_shard(empty(plain.config), shard_placement_fn=partial(cut_along, dim))
            assert models.load_pretrained(model, folder) == ([], [])
            assert_holds(model, plain)
            models.save_pretrained(model, out := tmp_path / f"{family}-{dim}", max_file_bytes=30_000)
            assert_same_files(out, folder)
        if not hp.get_rank():
            np.testing.assert_allclose(reference_logits(out), reference_logits(plain), atol=1e-5)
            assert "_hyper_parallel" not in (out / "config.json").read_text()


@pytest.mark.ranks(2, backends=("torch",))
def test_pipeline_parts_with_a_tie(tmp_path):
    plain = model_of("qwen3_moe", tie_word_embeddings=True, num_hidden_layers=4)
    on_first(lambda: plain.save_pretrained(tmp_path / "base"))
    stages = [("embed_tokens", "layers.0."), ("layers.1.",), ("layers.2.",), ("layers.3.", "model.norm", "lm_head")]

    def part(kept):
        model = empty(plain.config)
        for name, _ in list(model.named_parameters(remove_duplicate=False)):
            if not any(each in name for each in kept):
                path, _, key = name.rpartition(".")
                del model.get_submodule(path)._parameters[key]
        return model

    parts = list(map(part, stages[hp.get_rank() :: 2]))
    assert models.load_pretrained(parts, tmp_path / "base") == ([], [])
    for each in parts:
        assert_holds(each, plain)
    models.save_pretrained(parts, tmp_path / "out")
    assert_same_files(tmp_path / "out", tmp_path / "base")
    with pytest.raises(ValueError, match=r"lacks model\.layers\.2"):
        models.save_pretrained(parts[:1], tmp_path / "half")


@pytest.mark.ranks(1, backends=("torch",))
def test_older_and_other_layouts(tmp_path):
    def rewritten(family, change):
        (plain := model_of(family)).save_pretrained(folder := tmp_path / str(len(list(tmp_path.iterdir()))))
        save_file(change(stored(folder)), folder / "model.safetensors")
        return plain, folder

    masks = {"bias": np.ones((1, 1, 4, 4), bool), "masked_bias": np.array(-1e9, np.float32)}
    masks["rotary_emb.inv_freq"] = np.ones(2, np.float32)
    for family, change in {
        "gpt_neox": lambda old: old | {f"gpt_neox.layers.0.attention.{key}": mask for key, mask in masks.items()},
        "gpt2": lambda old: {key.removeprefix("transformer."): value for key, value in old.items()},
        "bert": lambda old: {key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in old.items()},
        "mixtral": lambda _: {key: value.numpy() for key, value in model_of("mixtral").state_dict().items()},
    }.items():
        plain, folder = rewritten(family, change)
        models.load_pretrained(model := empty(plain.config), folder)
        assert_holds(model, plain)
    models.save_pretrained(model, tmp_path / "fused")
    assert_same_files(tmp_path / "fused", folder)

    lost = {"experts.3.w1": "shapes that do not fit together", "experts.3.": r"is \(3, 96, 32\) in the checkpoint"}
    for part, message in lost.items():
        plain, folder = rewritten("mixtral", lambda old: {key: old[key] for key in old if part not in key})  # noqa: B023
        with pytest.raises(CheckpointMismatchError, match=message):
            models.load_pretrained(empty(plain.config), folder)
    plain, folder = rewritten("mixtral", lambda old: old)
    with pytest.raises(CheckpointMismatchError, match=r"Extra in it(.|\n)*model\.layers\.1\."):
        models.load_pretrained(empty(config_of("mixtral", num_hidden_layers=1)), folder)


@pytest.mark.ranks(2, backends=("torch",))
def test_an_adapter_takes_along_a_fused_weight_that_changed(tmp_path):
    import peft
    import torch
    import transformers

    plain = model_of("mixtral")
    on_first(lambda: plain.save_pretrained(tmp_path / "base"))
    model = peft.get_peft_model(empty(plain.config), peft.LoraConfig(r=2, target_modules=["q_proj"])).eval()
    models.load_pretrained(hp.fully_shard(model), tmp_path / "base")
    np.testing.assert_allclose(reference_logits(model), reference_logits(plain.eval()), atol=1e-5)
    with torch.no_grad():
        decoder_layers(model.get_base_model())[1][1].mlp.experts.gate_up_proj.mul_(2)
    models.save_pretrained(model, out := tmp_path / "adapter")
    assert len(stored(out)) == 4 + 1
    opened = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base"), out)
    np.testing.assert_allclose(reference_logits(opened), reference_logits(model), atol=1e-5)


@pytest.mark.ranks(1, backends=("torch",))
def test_any_box_of_a_rearranged_tensor_comes_from_little_more_than_itself():
    import torch

    values = {key: torch.randn(4, 96, 40) for key in "ab"}
    rng, read = np.random.default_rng(0), []

    def from_values(key, box, out):
        read.append(box.size)
        out[...] = box.of(values[key].numpy())

    for change in (
        lambda a, b: torch.cat([torch.stack(a.unbind(), 1), b.transpose(0, 1)], -1),
        lambda a, b: a.reshape(4, 48, 2, 40).transpose(1, 2).reshape(a.shape).chunk(3, 1)[1],
        lambda a, b: a.view(4, 2, 48, 40).transpose(1, 2).reshape(-1, 40).T.contiguous(),
        lambda a, b: torch.cat([a[1:2, 5:].squeeze(0), b.new_zeros(3, 40), b[:, [0, 3]].flatten(0, 1)]),
        lambda a, b: b.reshape(1, 15, 1024, 1).split([5, 10], 1)[1].to(torch.float16),
    ):
        view = view_of(change(*(traced(View("stored", (4, 96, 40), key)) for key in "ab")))
        view, expected = View.from_json(json.loads(json.dumps(view))), change(*values.values()).numpy()
        for _ in range(20):
            box = Box(*zip(*(sorted(rng.choice(length + 1, 2, replace=False).tolist()) for length in view.shape)))
            read.clear()
            view.read(from_values, box, out := np.empty(box.shape, expected.dtype))
            np.testing.assert_array_equal(out, box.of(expected))
            assert sum(read) <= 4 * box.size + 4096
    for change in (lambda a: a * 2, lambda a: a.mul_(2), lambda a: a[:, ::2], lambda a: a.flip(0)):
        with pytest.raises(NotImplementedError, match="does not only rearrange"):
            change(traced(View("stored", (4, 6), "a")))
    with pytest.raises(UsageError, match=r"has no `all_tied_weights_keys`.*Install transformers 5"):
        private.ties_of(torch.nn.Identity())


@pytest.mark.ranks(1, backends=("torch",))
def test_generation_where_the_cache_is_missing_fails_or_misleads():
    for family in ("openai-gpt", "xlstm", "dory", "mamba2"):
        model, tokens = model_of(family).eval(), IDS[0, :4].tolist()
        for token in itertools.islice(generate(model, tokens[:], Sampling(temperature=0)), 6):
            assert token == model(model.dummy_inputs["input_ids"].new([tokens]), use_cache=False).logits[0, -1].argmax()
            tokens.append(token)
