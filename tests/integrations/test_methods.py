"""The models' own `save_pretrained` and `generate`, with no other tool and no torch.distributed."""

import json
import subprocess
import sys
import time

import pytest

import hyper_parallel as hp
from tests.harness.pool import clean_environment
from tests.integrations.common import *

pytestmark = pytest.mark.slow
LINKS = ("default", "simulated")


def split(model, device, name="dp"):
    return hp.parallelize(model, hp.init_device_mesh(device, (hp.get_world_size(),), mesh_dim_names=(name,)))


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_save_pretrained_writes_the_files_of_one_process(tmp_path, device):
    import peft
    from safetensors.torch import load_file

    def adapted(model):
        config = peft.LoraConfig(r=3, target_modules=["q_proj"], modules_to_save=["norm"], init_lora_weights=False)
        hp.get_platform().device.manual_seed(0)
        return peft.get_peft_model(model, config)

    def prompted():
        model = tiny()
        hp.get_platform().device.manual_seed(0)
        config = peft.PromptEncoderConfig(num_virtual_tokens=3, encoder_hidden_size=4, task_type="CAUSAL_LM")
        return peft.get_peft_model(model, config)

    cases = [
        (tiny(tie_word_embeddings=True), split(tiny(tie_word_embeddings=True), device)),
        (tiny("mixtral"), split(tiny("mixtral"), device, "ep")),
        (adapted(tiny()), split(adapted(tiny()), device, "tp")),
        (adapted(tiny()), adapted(split(tiny(), device))),
        (tiny(tie_word_embeddings=True), split(tiny(tie_word_embeddings=True), device, "pp")),
        (tiny("mixtral"), split(tiny("mixtral"), device, "pp")),
        (adapted(tiny()), split(adapted(tiny()), device, "pp")),
        (prompted(), split(prompted(), device)),
    ]
    for index, (plain, sharded) in enumerate(cases):
        sharded.save_pretrained(ours := tmp_path / f"ours{index}", max_shard_size="40KB")
        saved_on_first(plain, theirs := tmp_path / f"theirs{index}", max_shard_size="40KB")
        assert {file.name for file in ours.iterdir()} == {file.name for file in theirs.iterdir()}
        for file in theirs.glob("*.safetensors"):
            assert_same(load_file(ours / file.name), load_file(file), 0)
        for file in theirs.glob("*.json"):
            assert json.loads((ours / file.name).read_text()) == json.loads(file.read_text())
    state = hp.full_state_dict(model := cases[0][1])
    if hp.get_rank() == 0:
        model.save_pretrained(tmp_path / "given", state_dict=dict(state))
        assert_same(reopened(tmp_path / "given"), state, 0)


@pytest.mark.ranks(2, backends=("torch",), fresh=True)
@pytest.mark.parametrize("other", ["at our barrier", "out of sight"])
def test_saving_on_rank_0_alone_names_the_cause(tmp_path, other):
    from hyper_parallel.integrations import saving
    from hyper_parallel.runtime.process_group import DEFAULT_TIMEOUT, current_world

    model, monitor = hp.parallelize(tiny()), current_world().monitor
    if other == "out of sight":
        saving.PATIENCE, monitor.timeout = 0.5, DEFAULT_TIMEOUT
    with pytest.raises(hp.RankDivergenceError, match="in save_pretrained, which all ranks must call"):
        if hp.get_rank() == 0:
            model.save_pretrained(tmp_path)
        while other == "out of sight" and not monitor.failure:
            time.sleep(0.05)
        hp.barrier()
    assert not any(tmp_path.glob("*.safetensors"))


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_generate_when_ranks_stop_at_different_lengths(device):
    import torch
    import transformers

    def generated(model, ids, seed, **options):
        torch.manual_seed(seed)
        return model.eval().generate(input_ids=ids, pad_token_id=0, eos_token_id=None, **options).tolist()

    rank = hp.get_rank()
    ids, length = token_ids(2, 3 + rank, seed=rank).to(device), {"max_new_tokens": 2 + 3 * rank}

    def t5():
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
        return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))

    for build, axis in (
        (t5, "dp"),
        (tiny, "dp"),
        (lambda: with_lora(tiny()), "dp"),
        (lambda: tiny("mixtral", experts_implementation="eager"), "ep"),
    ):
        plain, sharded = build().to(device), split(build(), device, axis)
        for options in {}, {"do_sample": True}, {"num_beams": 2}:
            assert generated(sharded, ids, rank, **length, **options) == generated(
                plain, ids, rank, **length, **options
            )

    # A rank that has finished must not run past its last position, nor add to its cache.
    plain, sharded = tiny("gpt2", n_positions=8).to(device), split(tiny("gpt2", n_positions=8), device)
    prompt = token_ids(1, 2 + 5 * rank).to(device)
    assert generated(sharded, prompt, 0, max_length=8) == generated(plain, prompt, 0, max_length=8)
    output = sharded.generate(prompt, max_length=7 + rank, eos_token_id=None, return_dict_in_generate=True)
    assert output.cache.get_seq_length() == 6 + rank

    plain, sharded = tiny().to(device), split(tiny(), device)
    for options in {"guidance_scale": 1.5}, {"prefill_chunk_size": 3}:  # they call the model outside the loop
        assert generated(sharded, ids, 0, **length, **options) == generated(plain, ids, 0, **length, **options)
    with hp.gathered(sharded):
        assert rank or generated(sharded, ids, 0, **length) == generated(plain, ids, 0, **length)
    ids, options = token_ids(2, 3).to(device), {"do_sample": True, "max_new_tokens": 6}
    assert generated(split(tiny(), device, "tp"), ids, rank, **options) == generated(plain, ids, 0, **options)
    options["use_cache"] = False
    assert generated(split(tiny(), device, "pp"), ids, rank, **options) == generated(plain, ids, 0, **options)
    with pytest.raises(ValueError, match="With adapters, generate needs all layers"):
        generated(split(with_lora(tiny()), device, "pp"), ids, rank, **options)


@pytest.mark.ranks(2, backends=("torch",))
def test_a_merged_model_is_called_without_its_wrapper(device):
    import peft
    import torch

    def adapted():
        model = tiny()
        torch.manual_seed(1)
        return peft.get_peft_model(model, lora(init_lora_weights=False))

    ids = token_ids(2)
    for axis in "dp", "tp":
        plain, merged = adapted().merge_and_unload(), split(adapted(), device, axis).merge_and_unload()
        for model in plain, merged:
            model.requires_grad_()(ids, labels=ids).loss.backward()
        torch.testing.assert_close(merged(ids).logits, plain(ids).logits)
        for ours, theirs in zip(merged.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(hp.full_grad(ours), theirs.grad)


LATER = """
import sys, torch, hyper_parallel as hp
model = hp.fully_shard(torch.nn.Linear(2, 2))
assert not {"accelerate", "lightning_fabric", "peft", "transformers", "trl"} & set(sys.modules)
import accelerate
accelerator = accelerate.Accelerator(cpu=True)
assert accelerator.prepare(model) is model
with accelerator.no_sync(model):
    model(torch.ones(2)).sum().backward()
assert model.weight.grad is None
"""


@pytest.mark.parametrize("backend", ["torch"])
def test_no_tool_is_imported_and_one_may_come_later(backend):
    subprocess.run([sys.executable, "-c", LATER], check=True, env=clean_environment())
