"""Asks transformers how it renames, fuses and splits a model's weights, by running that on tensors without memory."""

from __future__ import annotations

import copy
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.holdings import without_wrappers
from hyper_parallel.checkpoint.tensor_file import Stored
from hyper_parallel.errors import CheckpointMismatchError, UsageError, listed
from hyper_parallel.models.huggingface import private
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.hub_layout import HubLayout
from hyper_parallel.models.huggingface.tracing import on_meta, traced, view_of
from hyper_parallel.models.huggingface.views import View
from hyper_parallel.platform import Module, platform_for
from hyper_parallel.platform.common.walk import named_modules
from hyper_parallel.transport.arrays import FLOAT_DTYPES, Array
from hyper_parallel.transport.wire import Json

_OUTERMOST = "", "base_model.model"  # the latter is where PEFT keeps it
_FAILURES = (NotImplementedError, ValueError, RuntimeError, IndexError, KeyError, TypeError, AttributeError)


class Conversion:
    """For the class and the config of a model, which may be sharded, a pipeline's part, or inside PEFT's wrapper."""

    def __init__(self, model: Any, skeleton: Any) -> None:
        self._model, self._skeleton = model, skeleton  # the latter is whole, and has no memory
        self._shapes = {name: tuple(tensor.shape) for name, tensor in skeleton.state_dict().items()}
        self._ties = private.ties_of(skeleton)

    @staticmethod
    def of(model: Module) -> Conversion | None:
        """None unless it is a model of transformers, or of a subclass of one."""
        for path, module in named_modules(platform_for(model).modules, model):
            kinds = [kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.models.")]
            if kinds and hasattr(module, "base_model_prefix") and without_wrappers(path) in _OUTERMOST:
                skeleton = _skeleton(kinds[0], module) if private.converts_weights() else None
                return None if skeleton is None else Conversion(module, skeleton)
        return None

    def as_in_model(self, files: Mapping[str, Readable], own: Collection[str] = ()) -> dict[str, Readable]:
        """The files' tensors under the model's names and in its shapes. Those that are the model's `own` stay."""
        kept = {key: files[key] for key in own if key in files and key not in self._shapes}
        views = self._loaded(private.rules_of(self._skeleton), {k: files[k] for k in files if k not in kept})
        return dict.fromkeys(views, _Converted(views, files)) | kept

    def tied_to(self, name: str) -> list[str]:
        source = self._ties.get(name, name)
        return [source, *(target for target, other in self._ties.items() if other == source)]

    def is_optional(self, name: str) -> bool:
        return not private.that_matter(self._skeleton, [name], ())[0]

    def weights_among(self, files: Mapping[str, Readable], stored_config: Json) -> list[str]:
        """The keys that must find a place in the model."""
        foreign = private.that_matter(self._skeleton, (), [key for key in files if key not in self._shapes])[1]
        # Older versions saved masks, ids and constants, which follow from the config.
        foreign -= {name for name, _ in self._skeleton.named_buffers()}
        foreign = {key for key in foreign if (t := files[key].tensors[key]).shape and t.dtype in FLOAT_DTYPES}
        if self._is_text_part_of(stored_config):  # then only further layers are out of place, and not the towers
            alike = set(map(_unnumbered, self._shapes))
            foreign = {key for key in foreign if _unnumbered(key) in alike}
        return [key for key in files if key in self._shapes or key in foreign]

    def hub_layout(self, source: Mapping[str, Readable] | None) -> HubLayout:
        """As transformers would save the model after loading it from `source`."""
        rules = private.rules_loaded_with(self._model)
        if source is not None and rules is None:
            rules = private.rules_of(self._skeleton)
            names = {name for _, name, _ in private.matched(self._skeleton, rules, source)}
            rules = private.used(rules) if names & self._shapes.keys() else None
        tensors = {name: traced(View("stored", shape, name)) for name, shape in self._shapes.items()}
        try:
            views = {key: view_of(each) for key, each in private.reverted(self._skeleton, rules, tensors).items()}
        except _FAILURES:  # transformers also opens a file that has the model's own names
            views = {name: view_of(each) for name, each in tensors.items()}
        buffers = [name for name, _ in self._skeleton.named_buffers() if name in self._shapes]
        return HubLayout(views, self._ties, buffers)

    def _loaded(self, rules: list[private.Rule], files: Mapping[str, Readable]) -> dict[str, View]:
        views, converters = dict[str, View](), dict[str, private.Rule]()
        inputs = defaultdict[str, dict[str, tuple[str, object]]](dict)
        for key, name, match in private.matched(self._skeleton, rules, files):
            view = View("stored", files[key].tensors[key].shape, key)
            if match:
                converters.setdefault(name, match[0])
                inputs[name][key] = match[1], traced(view)
            elif name in views:  # the second is then reported as extra
                views[f"{key} (also stored as {views[name].how})"] = view
            else:
                views[name] = view
        for name, rule in converters.items():
            try:
                results = private.converted(self._skeleton, name, rule, inputs[name])
                views |= {each: view_of(tensor) for each, tensor in results.items()}
            except UsageError:
                raise
            except _FAILURES as error:
                advice = "Have transformers load it and save it again." if type(error) is NotImplementedError else ""
                raise CheckpointMismatchError(
                    f"transformers makes '{name}' of {listed(list(inputs[name]), most=3)}, but {error}. Nothing was "
                    f"changed. {advice or 'Check that the files are whole, and that the config is theirs.'}"
                ) from error
        return views

    def _is_text_part_of(self, config: Json) -> bool:
        own = self._skeleton.config
        return isinstance(config.get("text_config"), dict) and own.get_text_config() is own


class _Converted:
    def __init__(self, views: Mapping[str, View], files: Mapping[str, Readable]) -> None:
        self._views, self._files = views, files
        firsts = {name: next(view.leaves()).how for name, view in views.items()}
        self.tensors: dict[str, Stored] = {
            name: files[key].tensors[key]._replace(shape=views[name].shape) for name, key in firsts.items()
        }

    def read(self, key: str, box: Box, out: Array) -> None:
        self._views[key].read(lambda stored, part, into: self._files[stored].read(stored, part, into), box, out)


def _skeleton(kind: Any, model: Any) -> Any:
    """The conversions go by the names of classes and the shapes of weights, both of which sharding changes."""
    try:
        with on_meta().device:
            return private.build(kind, copy.deepcopy(model.config), attn_implementation="eager")
    except UsageError:
        raise
    except Exception:  # a subclass may have a config of its own. Its weights then go by their names
        return None


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)
