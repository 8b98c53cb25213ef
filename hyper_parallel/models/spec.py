"""All that the trainer knows of a model, and the models that `model.name` chooses between."""

from __future__ import annotations

import functools
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from pydantic import ValidationError

from hyper_parallel.core.axes import Axes
from hyper_parallel.core.wrap import forward_name
from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.expert_parallel.balancing import router_loss, routers_of
from hyper_parallel.expert_parallel.layer import Experts
from hyper_parallel.models.config import LlamaConfig, ModelConfig, MoEConfig, problems_in
from hyper_parallel.models.llama import Llama
from hyper_parallel.models.llama_plan import expert_parallel_plan
from hyper_parallel.platform import NAMES, Module, Tensor, modules
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.recompute.wrap import blocks_of
from hyper_parallel.tensor_parallel.parallelize import Plan, parallelize_module
from hyper_parallel.transport.wire import Json

if TYPE_CHECKING:
    from hyper_parallel.models.huggingface.hub_format import HubFormat

_SPECS: dict[str, ModelSpec] = {}


class Part(NamedTuple):
    """What to build: the whole model, or one pipeline stage."""

    layers: range  # of `model.num_hidden_layers`
    first: bool  # it takes token ids, and not hidden states
    last: bool  # it returns logits, and not hidden states


class Splitting(NamedTuple):
    cp_mode: str
    sequence_parallel: bool
    ep_chunks: int | None = None
    fused_loss: bool = False


class ModelSpec(ABC):
    """Subclass it, set `name`, and define `build`. Data parallelism needs no more.

    Attributes:
        name: What `model.name`, and so a checkpoint, calls it.
        config_class: Called with `model.args` and the keys of the `model` section that it has fields for: a dataclass
            or a pydantic model. By default, `build` gets the section itself.
        backends: The frameworks that it runs on.
        axes: Which of "tp", "cp", "pp" and "ep" it takes. The first two need a plan.
        seeds_itself: Whether its weights and dropout come from `Init`, and not from the framework's generators.
        takes_lora: Whether it reads `model.lora`.
        hub_format: How transformers describes and stores it, if it is a variant of our Llama.
    """

    name: str
    config_class: type[Any] = ModelConfig
    backends: tuple[str, ...] = NAMES
    axes: tuple[str, ...] = ()
    seeds_itself = takes_lora = False
    hub_format: HubFormat | None = None
    _cuts_rows = False  # whether it takes whole rows under tp and cp, and itself keeps the logits of a rank's tokens

    @property
    def deferred_init(self) -> bool:
        """Whether to build it without weights, which `materialize` then fills in."""
        return False

    @property
    def _is_built_in(self) -> bool:
        return type(self).__module__.startswith("hyper_parallel.")

    @property
    def _may_draw(self) -> bool:
        """From the global generators. A variant of one of our models inherits `seeds_itself`, whatever it adds."""
        return not (self.seeds_itself and self._is_built_in)

    @abstractmethod
    def build(self, config: Any, part: Part, seed: int) -> Module:
        """An unsharded module whose parameters have the names that they have in the whole model."""

    def blocks(self, model: Module) -> Iterable[Module]:
        """The modules to shard as units of their own: by default, the entries of its outermost lists."""
        return blocks_of(model)

    def tensor_parallel_plan(self, model: Module, sequence_parallel: bool) -> Plan:
        """For `parallelize_module`. The logits may be whole, or each rank's run of the vocabulary."""
        raise self._lacks("tp", "tensor_parallel_plan")

    def context_parallel_plan(self, model: Module, mode: str, tensor_parallel_size: int) -> Plan:
        """The ranks hold the tokens that `shard_sequence(..., balanced=True)` gives."""
        raise self._lacks("cp", "context_parallel_plan")

    def _apply_plans(self, model: Module, axes: Axes, options: Splitting) -> None:
        """Apply tensor, context and expert parallelism: by default, by the plans above."""
        if axes.tp:
            parallelize_module(model, axes.tp, self.tensor_parallel_plan(model, options.sequence_parallel))
        if axes.cp:
            tp = axes.tp.size() if axes.tp else 1
            parallelize_module(model, axes.cp, self.context_parallel_plan(model, options.cp_mode, tp))
        if axes.ep and routers_of(model):
            parallelize_module(model, axes.ep, expert_parallel_plan(cast(Llama, model), chunks=options.ep_chunks))

    def _expert_modules(self, model: Module) -> Iterable[Module]:
        """The modules whose weights differ between the expert-parallel ranks."""
        return (module for _, module in named_modules(modules, model) if isinstance(module, Experts))

    def _layers(self, model: Module) -> Iterable[Module]:
        """The blocks that every token passes, in order."""
        return self.blocks(model)

    def _mixes_rows(self, model: Module, settings: ModelConfig) -> bool:
        """Whether a row's loss may depend on the others of its micro-batch, as with a router or native dropout."""
        return True

    def _use_our_ops(self, model: Module) -> None:  # noqa: B027
        """Has layers that compute what a member of `ops` does call that, since it saves less for backward."""

    def _head_owner(self, model: Module) -> Module | None:
        """The module that, under `fusing`, may give what its head would get, since nothing else reads the logits."""
        return None

    def _routes_tokens(self, settings: ModelConfig) -> bool:
        return "ep" in self.axes

    def _computes_in(self, model: Module, dtype: object) -> None:  # noqa: B027
        """Hears what its weights will be cast to. None leaves them."""

    def keywords(self, model: Module, extras: Mapping[str, Any]) -> dict[str, object]:
        """The keyword arguments of a forward: by default, those of the `extras` that it takes."""
        taken = _arguments(getattr(type(model), forward_name(model))) if extras else ()
        return {name: value for name, value in extras.items() if name in taken or "**" in taken}

    def ways_to_pack(self, model: Module) -> Iterator[None]:
        """Yields after setting up each way, best first, until one is found to keep packed documents apart."""
        yield

    def logits(self, output: Any) -> Tensor:
        """[batch, seq, vocab], from what the last part returns."""
        return cast(Tensor, output)

    def auxiliary_loss(self, model: Module) -> Tensor | None:
        """Of the part's last forward, as a mean over its tokens. By default, that of its routers."""
        return router_loss(model)

    def completed(self, settings: ModelConfig, max_seq_len: int) -> dict[str, object]:
        """The keys of the `model` section that follow from `weights_path`."""
        return {}

    def check_layout(self, settings: ModelConfig, tp: int, head_ranks: int, ep: int) -> None:  # noqa: B027
        """Raise `ValueError` for sizes that do not fit. Ulysses cuts the heads among `head_ranks` further ranks."""

    def export_configs(self, model: Module) -> dict[str, Json]:
        """The `hf_config` and `peft_config` that a checkpoint keeps for `hyper-parallel export`."""
        return {}

    def configure(self, settings: ModelConfig) -> object:
        """What `build` gets. A key that it would not see is refused."""
        if self.config_class is ModelConfig:
            return settings
        fields = getattr(self.config_class, "model_fields", None) or inspect.signature(self.config_class).parameters
        for key, field in MoEConfig.model_fields.items():
            if key not in (*fields, "vocab_size", "num_hidden_layers") and getattr(settings, key) != field.default:
                other = "" if key in LlamaConfig.model_fields else ", or set name: moe"
                raise UsageError(f"model.{key} means nothing to a {self.name} model. Remove it{other}.")
        for key in settings.args:
            if key not in fields and (others := ModelConfig.further_keys.get(key)):
                fix = f"Remove it, or set name: {' or '.join(others)}."
                raise UsageError(f"model.{key} means nothing to a {self.name} model. {fix}")
            if (key in ModelConfig.model_fields and key != "pad_token_id") or key not in fields:  # it may stand in both
                own = [name for name in fields if name not in ModelConfig.model_fields]
                fix = f"Set model.{key}." if key in fields else f"It takes {', '.join(own) or 'none'}."
                raise UsageError(f"model.args.{key} is not a further setting of a {self.name} model. {fix}")
        # The class's own defaults stand, but for the two sizes that the trainer itself goes by.
        given = {*settings.model_fields_set, "vocab_size", "num_hidden_layers", *_required(self.config_class)}
        with as_usage_error(f"The settings of the {self.name} model: ", TypeError):
            try:
                return self.config_class(**settings.model_dump(include=given & set(fields)) | settings.args)
            except ValidationError as error:
                raise ValueError(problems_in(error)) from None

    def _lacks(self, axis: str, method: str) -> TypeError:
        return TypeError(f"{type(self).__name__} lists {axis!r} in its axes, so it must define {method}.")


def register_model_spec(spec: ModelSpec) -> None:
    """Let `model.name` choose it in this process. Every rank must do so, before it loads the config."""
    check_spec(spec)
    is_new = spec.name.lower() not in _SPECS
    _SPECS[spec.name.lower()] = spec
    if is_new and spec._is_built_in and issubclass(spec.config_class, LlamaConfig):
        ModelConfig.aliases.update(spec.config_class.aliases)
        for key in spec.config_class.model_fields.keys() - ModelConfig.model_fields.keys():
            ModelConfig.further_keys.setdefault(key, []).append(spec.name)


def hub_formats() -> dict[HubFormat, str]:
    """Each with the name of the first model that has it: a variant inherits the format, but is not what it stores."""
    found: dict[HubFormat, str] = {}
    for name, spec in _SPECS.items():
        if spec.hub_format is not None:
            found.setdefault(spec.hub_format, name)
    return found


def get_model_spec(name: str) -> ModelSpec:
    if name.lower() not in _SPECS:
        raise UsageError(
            f"model.name should be {', '.join(map(repr, _SPECS))} or your own, not {name!r:.60}. For your own, call "
            "register_model_spec first, or leave the name out and pass Trainer its model_spec."
        )
    return _SPECS[name.lower()]


def check_spec(spec: object) -> None:
    if not isinstance(spec, ModelSpec):
        given = f"the class {spec.__name__}" if isinstance(spec, type) else f"a {type(spec).__name__}"
        raise TypeError(f"Expected an instance of a subclass of ModelSpec, not {given}.")
    kind, name = type(spec).__name__, getattr(spec, "name", None)
    if not (isinstance(name, str) and name):
        raise TypeError(f"{kind} needs a `name`, such as 'my_model'.")
    known = _SPECS.get(name.lower())
    if known and type(known) is not type(spec) and known._is_built_in:
        raise ValueError(
            f"{kind} is named {name!r}, so its checkpoints would pass for ours. Give it a name of its own."
        )
    for attribute, allowed in ("axes", ("tp", "cp", "pp", "ep")), ("backends", NAMES):
        if not set(values := getattr(spec, attribute)) <= set(allowed):
            raise ValueError(f"{kind}.{attribute} must be a tuple of some of {allowed}, not {values!r}.")


def _required(kind: type) -> list[str]:
    return [name for name, each in inspect.signature(kind).parameters.items() if each.default is each.empty]


@functools.cache
def _arguments(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(getattr(function, "unwrapped", function)).parameters.values()
    return ["**" if each.kind is each.VAR_KEYWORD else each.name for each in parameters]
