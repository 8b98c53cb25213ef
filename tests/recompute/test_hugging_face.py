"""Hugging Face models use their own switch, and other models never load transformers."""

import subprocess
import sys

import pytest

import hyper_parallel as hp
from tests.harness.pool import ROOT, clean_environment
from tests.recompute.nets import assert_same, train


def _llama():
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, attention_dropout=0.2, **sizes)).train()


def _train(model):
    """The results, the runs of a block's inside, and the number of multiplications."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    runs, ids = [], torch.arange(14).reshape(2, 7)
    activation = next(module for name, module in model.named_modules() if name.endswith("act_fn"))
    hook = activation.register_forward_pre_hook(lambda *_: runs.append(1))
    torch.manual_seed(1)
    with FlopCounterMode(display=False) as counter:
        model(input_ids=ids, labels=ids).loss.backward()
    results = train(model, lambda model, _: model(input_ids=ids, labels=ids).loss)
    hook.remove()
    return results, len(runs) / 4, counter.get_total_flops()


@pytest.mark.ranks(1, backends=("torch",))
@pytest.mark.parametrize("swap", [False, True])
def test_every_option_is_honoured(swap):
    import torch.utils.checkpoint

    expected, _, plain_work = _train(_llama())
    work = {}
    for mode in ("full", "selective"):
        model = hp.apply_activation_checkpointing(_llama(), mode, swap_inputs=swap)
        found, runs, work[mode] = _train(model)
        assert_same(found, expected)
        assert runs == 2
        native = model.model.layers[0]._gradient_checkpointing_func.func is torch.utils.checkpoint.checkpoint
        assert native == (mode == "full" and not swap)
        assert _train(hp.apply_activation_checkpointing(model, "off"))[1] == 1
    assert plain_work <= work["selective"] < work["full"]


@pytest.mark.ranks(1, backends=("torch",))
def test_single_layers_and_a_model_inside_a_wrapper():
    import peft

    model = _llama()
    for layer in model.model.layers:
        hp.checkpoint_wrapper(layer)
    found, runs, _ = _train(model)
    assert_same(found, _train(_llama())[0])
    assert runs == 2

    def adapted():
        return peft.get_peft_model(_llama(), peft.LoraConfig(target_modules=["q_proj", "up_proj"], lora_dropout=0.1))

    found, runs, _ = _train(hp.apply_activation_checkpointing(adapted(), "selective"))
    assert_same(found, _train(adapted())[0])
    assert runs == 2


PLAIN = """
import sys
import hyper_parallel as hp
from tests.recompute import nets

nets.train(hp.apply_activation_checkpointing(nets.stack()[0], "selective", swap_inputs=True), steps=1)
assert not {"transformers", "tensorflow", "torch._dynamo"} & set(sys.modules)
"""


def test_a_plain_model_loads_neither_transformers_nor_tensorflow(backend):
    environment = clean_environment(HYPER_PARALLEL_PLATFORM=backend)
    subprocess.run([sys.executable, "-c", PLAIN], cwd=ROOT, env=environment, check=True)
