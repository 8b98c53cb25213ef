"""All that we wrap, override or read in other tools beyond their documented interface, and the check for it."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from importlib import import_module, metadata
from typing import Any

TESTED = {"accelerate": "1.16", "lightning_fabric": "2.6", "peft": "0.22", "transformers": "5.27", "trl": "1.20"}

# By module, the functions that `patches` wraps, each with the function of ours that gets it as its first argument.
WRAPPED = {
    "accelerate.accelerator": {
        f"Accelerator.{name}": "accelerate.on_meeting"
        for name in ("prepare", "prepare_model", "no_sync", "get_state_dict", "save_model")
    },
    "peft.peft_model": {
        "PeftModel.add_adapter": "adapters.add_adapter",
        "PeftModel.save_pretrained": "saving.save_pretrained",
    },
    "peft.tuners.lora.layer": {
        "ParamWrapper._activate_lora": "adapters.adapted",
        "ParamWrapper.get_param": "adapters.get_param",
    },
    "peft.tuners.tuners_utils": {
        "BaseTuner.inject_adapter": "late_adapters.inject_adapter",
        "BaseTuner.merge_adapter": "adapters.merge",
        "BaseTuner.merge_and_unload": "adapters.unload",
        "BaseTuner.unload": "adapters.unload",
    },
    "peft.utils.other": {"ModulesToSaveWrapper.update": "adapters.update"},
    "transformers.generation.utils": {"GenerationMixin.generate": "generation.generate"},
    "transformers.modeling_utils": {"PreTrainedModel.save_pretrained": "saving.save_pretrained"},
    "transformers.trainer": {
        "Trainer.create_accelerator_and_postprocess": "transformers.on_meeting",
        "Trainer._validate_args": "transformers.on_meeting",  # the first call after `model_init`
    },
    "trl.trainer.utils": {"add_fused_lm_head": "trl_head.add_fused_lm_head", "hash_module": "saving.hash_module"},
}

# By class, the members that a subclass of ours overrides or calls. A method that is gone would be skipped silently.
_MEMBERS = {
    "transformers.Trainer": (
        "_get_train_sampler",
        "_issue_warnings_after_load",
        "_load_best_model",
        "_load_from_checkpoint",
        "_load_optimizer_and_scheduler",
        "_load_rng_state",
        "_move_model_to_device",
        "_save",
        "_save_checkpoint",
        "_save_optimizer_and_scheduler",
        "_validate_args",
        "call_model_init",
        "create_accelerator_and_postprocess",
        "floating_point_ops",
        "get_total_train_batch_size",
    ),
    "trl.trainer.utils": ("add_fused_lm_head", "FusedCausalLMOutput", "hash_module"),
    "lightning_fabric.strategies.DDPStrategy": ("_convert_stateful_objects_in_state",),
}

# Attributes of instances.
MODELS, OPTIMIZERS, LOADERS = "_models", "_optimizers", "_dataloaders"  # an Accelerator's
SCHEDULERS = "_schedulers"
SAVE_HOOKS = "_save_model_state_pre_hook"
FORWARD_WITHOUT_AUTOCAST = "_original_forward"  # on a model that accelerate has prepared
SYNC_CONTROL = "_backward_sync_control"  # a Fabric strategy's
GET_NAME = "_get_name"  # a transformers model's

# Without these, a model that is given by name is loaded whole.
LOAD_BY_NAME = "create_model_from_path"  # a global of the modules of TRL's trainers
KERNELS_ENABLED = "transformers.integrations.hub_kernels._kernels_enabled"

# Globals of trl.trainer.utils that suit its fused head to a CPU. It is right without them, so they may be missing.
# Its own tiles of 32,768 logits a token lie far outside the cache, and it skips unlabelled tokens only under Triton.
HEAD_ON_CPU = {"_CHUNKED_LOGPROB_CHUNK_SIZE": 512, "_use_triton": lambda device: True}


def require(path: str) -> Any:
    """A class, function or module of a tool, such as "transformers.Trainer", with all that we need of it."""
    tool, *steps = path.split(".")
    try:
        found: Any = import_module(tool)
    except ModuleNotFoundError as error:
        if error.name != tool:
            raise
        raise ImportError(f"This needs {tool}: pip install '{_requirement(tool)}'.") from None
    for count, step in enumerate(steps, 1):
        try:
            found = getattr(found, step, None) or import_module(".".join([tool, *steps[:count]]))
        except ModuleNotFoundError:
            raise _unsupported(tool, [path]) from None
    check(found, tool, *_MEMBERS.get(path, ()))
    return found


def check(owner: object, tool: str, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise _unsupported(tool, missing)


@contextlib.contextmanager
def replaced(owner: object, attributes: Mapping[str, object]) -> Iterator[None]:
    """Those that `owner` has."""
    state, names = vars(owner), [name for name in attributes if hasattr(owner, name)]
    before = {name: state[name] for name in names if name in state}
    state.update({name: attributes[name] for name in names})
    try:
        yield
    finally:
        for name in names:
            state.pop(name, None)
        state.update(before)


def _unsupported(tool: str, missing: list[str]) -> ImportError:
    return ImportError(
        f"{tool} {_version(tool)} has no {', '.join(missing)}, which hyper_parallel needs to give it a sharded model. "
        f"Install the version that it is tested with: pip install '{_requirement(tool)}'."
    )


def _requirement(tool: str) -> str:
    return f"{tool.replace('_', '-')}=={TESTED[tool]}.*"


@functools.cache
def _version(tool: str) -> str:
    try:
        return metadata.version(tool)
    except metadata.PackageNotFoundError:
        return "as installed"
