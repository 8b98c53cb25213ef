"""All that reading and writing files asks of transformers and is not in its public interface. Written for 5.27."""

from __future__ import annotations

import contextlib
import copy
import importlib
from collections.abc import Collection, Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from hyper_parallel.errors import CheckpointMismatchError, UsageError
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.versions import CONVERTING, blaming

Rule = Any  # a WeightRenaming or a WeightConverter


def _part(owner: object, name: str) -> Any:
    """An attribute of an object, or of a module of transformers."""
    transformers = hf_library("transformers", "A transformers model")
    try:
        return getattr(importlib.import_module(f"transformers.{owner}") if isinstance(owner, str) else owner, name)
    except (ImportError, AttributeError):
        raise UsageError(
            f"transformers {transformers.__version__} has no `{name}`, by which its files are matched with its models. "
            "Install transformers 5.27."
        ) from None


def converts_weights() -> bool:
    """Otherwise weights go by their names. Before version 5, the files had a language model's as they were."""
    return not CONVERTING.shortfall()


@contextlib.contextmanager
def naming_the_version(model: Any) -> Iterator[None]:
    """Files may not fit a model of transformers only because its weights went by their names."""
    try:
        yield
    except CheckpointMismatchError as error:
        if hasattr(model, "base_model_prefix") and (shortfall := CONVERTING.shortfall()):
            raise CheckpointMismatchError(f"{error}\n{shortfall}. For such files, run: {CONVERTING.fix}") from None
        raise


def build(kind: Any, config: Any, **options: object) -> Any:
    with blaming("transformers"):
        return _part(kind, "_from_config")(config, **options)


def attention_of(config: Any) -> str:
    return str(_part(config, "_attn_implementation"))


def rules_of(model: Any) -> list[Rule]:
    """New ones, which will remember whether they were used."""
    return list(_part("conversion_mapping", "get_model_conversion_mapping")(model))


def used(rules: list[Rule]) -> list[Rule]:
    return [rule for rule in rules if _part(rule, "was_used")()]


def rules_loaded_with(model: Any) -> list[Rule] | None:
    """None unless transformers itself loaded it."""
    return getattr(model, "_weight_conversions", None)


def matched(model: Any, rules: list[Rule], keys: Collection[str]) -> Iterator[tuple[str, str, tuple[Rule, str] | None]]:
    """In the order of joining: each key, its name in the model, and any converter with the pattern that matched."""
    rename, order, converter = (
        _part("core_model_loading", name) for name in ("rename_source_key", "dot_natural_key", "WeightConverter")
    )
    renamings, converters = ([rule for rule in rules if isinstance(rule, converter) == kind] for kind in (False, True))
    owners = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    names, prefix = model.state_dict(), model.base_model_prefix
    for key in sorted(keys, key=order):
        name, pattern = rename(key, renamings, converters, prefix, names)
        if name not in names and key in names:
            name, pattern = key, None
        yield key, name, (owners[pattern], pattern) if pattern is not None and name in names else None


def converted(model: Any, name: str, rule: Rule, inputs: Mapping[str, tuple[str, object]]) -> dict[str, Any]:
    """What a converter makes of its `inputs`, which are a pattern and a tensor for each key."""
    rule = copy.deepcopy(rule)
    for key, (pattern, tensor) in inputs.items():
        _part(rule, "add_tensor")(name, key, pattern, tensor)
    results = _part(rule, "convert")(name, model=model, config=model.config)
    return {name: result[0] if isinstance(result, list) else result for name, result in results.items()}


def reverted(model: Any, rules: list[Rule] | None, tensors: dict[str, Any]) -> dict[str, Any]:
    """What `save_pretrained` would write of a model that was loaded with these rules, or not at all."""
    model._weight_conversions = rules
    return dict(_part("core_model_loading", "revert_weight_conversion")(model, tensors))


def that_matter(model: Any, missing: Collection[str], extra: Collection[str]) -> tuple[set[str], set[str]]:
    """Without those that transformers passes over."""
    found = SimpleNamespace(missing_keys=set(missing), unexpected_keys=set(extra))
    _part(model, "_adjust_missing_and_unexpected_keys")(found)
    return found.missing_keys, found.unexpected_keys


def ties_of(model: Any) -> dict[str, str]:
    """For each name that a file need not have, the one that it is filled from."""
    return dict(_part(model, "all_tied_weights_keys"))


def renamed_again(model: Any, names: Collection[str]) -> list[str]:
    """Modules whose names the model's own renamings change. PEFT does that to an adapter's, and then misses them."""
    renaming = _part("core_model_loading", "WeightRenaming")
    rules = [rule for rule in rules_of(model) if isinstance(rule, renaming)]
    rename = _part("core_model_loading", "rename_source_key")
    return [name for name in names if rename(f"{name}.lora_A.weight", rules, [])[0] != f"{name}.lora_A.weight"]


def config_file_among(names: list[str]) -> str:
    """Of a model that has a config for each of several versions of transformers."""
    return str(_part("configuration_utils", "get_configuration_file")(names))


def peft_refuses(adapter: Any, model: Any, name: str) -> bool:
    """Fused kernels go round some layers, so PEFT puts no adapter on those."""
    tuners = hf_library("peft.tuners.tuners_utils", "model.lora", "lora")
    try:
        getattr(tuners, "_check_lora_target_modules_mamba", lambda *_: None)(adapter, model, name.rpartition(".")[2])
    except ValueError:
        return True
    return False
