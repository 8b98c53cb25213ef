"""Translates between our factors and PEFT's adapter file. It goes by names and shapes, and needs no framework."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.tensor_file import Stored
from hyper_parallel.expert_parallel.layer import MATRICES
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.views import View
from hyper_parallel.models.lora.settings import rank_of
from hyper_parallel.platform import Shape
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

PREFIX = "base_model.model."


class Kind(NamedTuple):
    """Of adapter. PEFT puts one around a linear layer, or on a bare `parameter` of transformers' module."""

    a: str
    bs: tuple[str, ...]
    weights: tuple[str, ...]  # ours, that each of `bs` changes
    parameter: str = ""


LINEAR = Kind("lora_A", ("lora_B",), ("weight",))
ROUTER = Kind("lora_A_weight", ("lora_B_weight",), ("weight",), "weight")
GATE_UP = Kind("lora_A_gate_up", ("lora_B_gate", "lora_B_up"), MATRICES[:2], "gate_up_proj")
DOWN = Kind("lora_A_down", ("lora_B_down",), MATRICES[2:], "down_proj")
KINDS = LINEAR, ROUTER, GATE_UP, DOWN
FACTOR_KEYS = frozenset(key for kind in KINDS for key in (kind.a, *kind.bs))


class Place(NamedTuple):
    path: str  # of the module
    kind: Kind

    @property
    def target(self) -> str:
        """As PEFT's config names it."""
        return f"{self.path}.{self.kind.parameter}".removesuffix(".")

    @property
    def is_of_experts(self) -> bool:
        return self.kind in (GATE_UP, DOWN)

    def key(self, factor: str, among: Collection[Place]) -> str:
        """Two adapters on one module are nested."""
        is_inner = self.kind is GATE_UP and Place(self.path, DOWN) in among
        return f"{PREFIX}{self.path}{'.base_layer' * is_inner}.lora_{factor}.weight"


def places_among(names: Iterable[str]) -> dict[Place, None]:
    """From the names of a model's tensors."""
    steps = [name.rpartition(".") for name in names]
    return {Place(path, kind): None for path, _, key in steps for kind in KINDS if key == kind.a}


def is_in_file(place: Place, keys: Collection[str], config: Json) -> bool:
    outer, inner = (f"{PREFIX}{place.path}{step}.lora_A.weight" in keys for step in ("", ".base_layer"))
    if inner or not (outer and place.is_of_experts):
        return outer
    return any(f".{place.target}".endswith(f".{name}") for name in config.get("target_parameters") or ())


def as_theirs(shapes: Mapping[str, Shape], settings: Json) -> dict[str, View]:
    """Our factors among some tensors, by their keys in the file."""
    views, places = dict[str, View](), places_among(shapes)
    for place in places:
        a, *bs = (View("stored", shapes[n], n) for n in (f"{place.path}.{k}" for k in (place.kind.a, *place.kind.bs)))
        b = bs[0]
        if place.is_of_experts:  # ours is [experts x rank, outputs], and theirs [outputs, rank x experts]
            (rows, width), rank = b.shape, rank_of(settings, place.target)
            sizes = rows // rank, rank, width * len(bs)
            stack = View("reshape", sizes, None, (View("cat", (rows, sizes[2]), 1, tuple(bs)),))
            b = View("reshape", (sizes[2], rows), None, (View("cut", sizes[::-1], ((0, 0, 0), (2, 1, 0)), (stack,)),))
        views |= {place.key("A", places): a, place.key("B", places): b}
    return views


def name_in_file(name: str, places: Collection[Place]) -> str:
    """For a tensor that is no factor. PEFT loads it by its name in the adapted model."""
    path, _, key = name.rpartition(".")
    return f"{PREFIX}{path}{'.base_layer' * sum(Place(path, kind) in places for kind in KINDS)}.{key}"


def with_targets(settings: Json, names: Collection[str]) -> Json:
    """The config for a model with these tensors."""
    places = places_among(names)
    layers = [place.path for place in places if place.kind is LINEAR]
    adapted = {f"{path}." for path in layers}
    others = {step for name in names if name[: name.rfind(".") + 1] not in adapted for step in name.split(".")}
    # A last step stands for all its layers, unless something else has that name too.
    targets = {path if (last := path.rpartition(".")[2]) in others else last for path in layers}
    return {"peft_type": "LORA", "task_type": "CAUSAL_LM", "inference_mode": True, "bias": "none", **settings} | {
        "target_modules": sorted(targets),
        "target_parameters": [place.target for place in places if place.kind is not LINEAR] or None,
    }


class _Translated:
    def __init__(self, files: Mapping[str, Readable], views: Mapping[str, View]) -> None:
        self._files, self._views = files, views
        firsts = {name: next(view.leaves()).how for name, view in views.items()}
        self.tensors: dict[str, Stored] = {
            name: files[key].tensors[key]._replace(shape=views[name].shape) for name, key in firsts.items()
        }

    def read(self, key: str, box: Box, out: Array) -> None:
        self._views[key].read(lambda stored, *rest: self._files[stored].read(stored, *rest), box, out)


def as_ours(files: Mapping[str, Readable], config: Json) -> dict[str, Readable]:
    """The tensors of an adapter's file, under our names and in our shapes."""
    views = {key: View("stored", file.tensors[key].shape, key) for key, file in files.items()}
    paths = [key[len(PREFIX) : -len(".lora_A.weight")] for key in views if key.endswith(".lora_A.weight")]
    places = [place for path in paths for place in _places_at(path, views, config)]
    ours = {}
    for place in places:
        keys = [place.key(factor, places) for factor in "AB"]
        if all(key in views and len(views[key].shape) == 2 for key in keys):
            a, b = map(views.pop, keys)
            ours[f"{place.path}.{place.kind.a}"] = a
            ours |= {f"{place.path}.{name}": view for name, view in zip(place.kind.bs, _parts(b, place, config))}
    ours |= {key.removeprefix(PREFIX).replace(".base_layer", ""): view for key, view in views.items()}
    return dict.fromkeys(ours, _Translated(files, ours))


def _places_at(path: str, keys: Collection[str], config: Json) -> list[Place]:
    if path.endswith(".base_layer"):
        return []  # it comes with the adapter around it
    on_experts = [Place(path, kind) for kind in (GATE_UP, DOWN) if is_in_file(Place(path, kind), keys, config)]
    if on_experts and path.endswith(".experts"):
        return on_experts
    return [Place(path, ROUTER if path.endswith(".mlp.gate") else LINEAR)]


def _parts(b: View, place: Place, config: Json) -> list[View]:
    (outputs, rows), rank, count = b.shape, rank_of(config, place.target), len(place.kind.bs)
    if not place.is_of_experts or rows % rank or outputs % count:  # loading names a shape that does not fit
        return [b] * count
    width, stack = outputs // count, View("reshape", (outputs, rank, rows // rank), None, (b,))
    cuts = [View("cut", (rows // rank, rank, width), ((i * width, 0, 0), (2, 1, 0)), (stack,)) for i in range(count)]
    return [View("reshape", (rows, width), None, (cut,)) for cut in cuts]
