"""Tiny models and data, and the comparison of weights. A layout is the sizes of a mesh by name, or None for DDP."""

import gc
import math
import os
import warnings
from collections import ChainMap
from functools import partial

import pytest

import hyper_parallel as hp
from hyper_parallel.core.objects import from_first, to_first
from hyper_parallel.integrations.sharded import stages_around
from tests.families.tiny import model_of

ON_TORCH = [pytest.mark.parametrize("backend", ["torch"]), pytest.mark.slow]
ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "TQDM_DISABLE": "1",
}
VOCABULARY = 61
ROWS = 4  # of a micro-batch, over all ranks


def start(store, link="gloo"):
    import torch

    warnings.simplefilter("ignore")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    torch.distributed.init_process_group(link, f"file://{store}", rank=rank, world_size=size)


def tiny(family="llama", **changes):
    return model_of(family, vocab_size=VOCABULARY, **changes)


def with_lora(model):
    import peft
    import torch

    torch.manual_seed(1)
    return peft.get_peft_model(model, lora())


def lora(**options):
    import peft

    return peft.LoraConfig(r=3, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM", **options)


def mesh_of(layout):
    return hp.init_device_mesh("cpu", tuple(layout.values()), mesh_dim_names=tuple(layout))


def laid_out(model, layout):
    return model if layout is None else hp.parallelize(model, mesh_of(layout))


def rows_a_rank(layout):
    twins = math.prod(size for name, size in (layout or {}).items() if name in ("tp", "cp", "pp"))
    return ROWS * twins // hp.get_world_size()


def token_ids(count, length=10, seed=0):
    import torch

    return torch.randint(3, VOCABULARY, (count, length), generator=torch.Generator().manual_seed(seed))


def new_accelerator(**options):
    import accelerate

    forget_accelerate()
    return accelerate.Accelerator(cpu=True, **options)


def forget_accelerate():
    from accelerate.state import AcceleratorState, GradientState

    AcceleratorState._reset_state()
    GradientState._reset_state()
    gc.freeze()  # each `train` collects, which takes longer than its steps


def weights(model):
    """Of all stages, if it has some."""
    own = dict(hp.full_state_dict(model := getattr(model, "module", model)))
    if not stages_around(model):
        return own
    return from_first(partial(dict, ChainMap(*to_first(own))))


def assert_same(found, expected, tolerance=2e-5):
    import torch

    found, expected = (each if isinstance(each, dict) else weights(each) for each in (found, expected))
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=tolerance)


def assert_moved(model, initial):
    """Or agreeing would show nothing."""
    after, before = weights(model), weights(initial)
    assert max(float((after[key] - before[key]).abs().max()) for key in before) > 1e-3


def reopened(folder):
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def saved_on_first(model, folder, **options):
    if hp.get_rank() == 0:
        model.save_pretrained(folder, **options)
    hp.barrier()
    return str(folder)
