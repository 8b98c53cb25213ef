"""The configs of a LoRA run's base and first adapter. Its checkpoints lean on both, so they must stay as they were."""

from __future__ import annotations

import contextlib

from pydantic import BaseModel

from hyper_parallel.errors import UsageError, as_usage_error, listed
from hyper_parallel.models.config import ModelConfig
from hyper_parallel.models.huggingface.architecture import read_config
from hyper_parallel.models.huggingface.config import from_hf_config
from hyper_parallel.models.huggingface.source import ADAPTER_CONFIG, CONFIG, Source
from hyper_parallel.models.lora.settings import computing_keys, stored_settings
from hyper_parallel.models.transformers_spec import TransformersSpec
from hyper_parallel.transport.wire import Json

_HARMLESS = {
    "transformers_version",
    "_name_or_path",
    "dtype",
    "torch_dtype",
    "use_cache",
    "bos_token_id",
    "eos_token_id",
}


class Origins(BaseModel):
    base: Json
    adapter: Json | None = None

    @staticmethod
    def of(model: ModelConfig) -> Origins:
        with as_usage_error("model.weights_path: "):
            return Origins(base=Source(str(model.weights_path), cached=True).config(), adapter=_adapter_of(model))

    def check_base(self, model: ModelConfig, now: Json) -> None:
        """The same config may have been saved again in other words."""
        if now != self.base:
            pair = self.base, now
            with contextlib.suppress(ValueError):
                pair = _understood(model, self.base), _understood(model, now)
            _refuse_changes(f"The {CONFIG} of the base, '{model.weights_path}',", *pair)

    def check_adapter(self, model: ModelConfig) -> None:
        name = f"The {ADAPTER_CONFIG} of '{model.lora.adapter_path}'"
        _refuse_changes(name, self.adapter or {}, _adapter_of(model) or {})


def _adapter_of(model: ModelConfig) -> Json | None:
    if (path := model.lora.adapter_path) is None:
        return None
    with as_usage_error("The run began from an adapter, and needs its folder: "):
        return computing_keys(stored_settings(Source(path, cached=True)))


def _understood(model: ModelConfig, content: Json) -> Json:
    if model.name == TransformersSpec.name:
        return dict(read_config(str(model.weights_path), content).to_dict())
    shape = from_hf_config(content, str(model.weights_path))
    return shape.model_dump(exclude=shape.free_keys)


def _refuse_changes(what: str, before: Json, now: Json) -> None:
    if keys := [key for key in {**before, **now} if key not in _HARMLESS and before.get(key) != now.get(key)]:
        changes = [f"{key} from {before.get(key)!s:.60} to {now.get(key)!s:.60}" for key in keys]
        raise UsageError(f"{what} has changed since this run trained on it: {listed(changes, '; ', 3)}. Restore it.")
