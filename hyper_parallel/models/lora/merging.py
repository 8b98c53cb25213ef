"""Shows a checkpoint of a LoRA model as one of the plain model, with each adapter added to its weight."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.models.huggingface.hub_layout import name_in_base, reader_of
from hyper_parallel.models.lora.files import DOWN, FACTOR_KEYS, places_among
from hyper_parallel.models.lora.settings import odd_keys, rank_of, scale_of
from hyper_parallel.platform import Shape
from hyper_parallel.transport.arrays import DTYPES, Array
from hyper_parallel.transport.wire import Json

Reader = Callable[[Box, Array], None]
Change = Callable[[Box], Array]

_OF_PEFT = re.compile(r"\.(lora_|trainable_tokens_)\w+\.")
_BESIDE_THE_FACTORS = "bias", "modules_to_save", "ensure_weight_tying"  # their tensors are in the checkpoint
_FIRST_OF_PEFT = re.compile(r"(.*)\.lora_(embedding_)?A(\.[^.]+(?:\.weight)?)")


class _Weight(NamedTuple):
    stored: str  # its first name in the checkpoint
    shape: Shape
    dtype: str
    read: Reader


class Merged(Checkpoint):
    """It serves an export. `base` reads the weights that the checkpoint leaves out."""

    def __init__(self, checkpoint: Checkpoint, base: Mapping[str, Reader], settings: Json) -> None:
        self.path, self._weights = checkpoint.path, dict(_plain_weights(checkpoint, base))
        tensor = functools.lru_cache(maxsize=4)(lambda name: checkpoint.tensor(name).astype(np.float32))
        self._changes = dict(_of_ours(checkpoint, tensor, settings))
        self._changes |= _of_peft(checkpoint, tensor, settings, self._weights)
        firsts = dict[str, str]()
        same = {
            name: firsts.setdefault(w.stored, name) for name, w in self._weights.items() if name not in self._changes
        }
        aliases = {name: first for name, first in same.items() if name != first}  # an adapter unties its weight
        self.manifest = checkpoint.manifest.model_copy(update={"aliases": aliases})

    @property
    def shapes(self) -> dict[str, Shape]:
        return {name: weight.shape for name, weight in self._weights.items()}

    def shape(self, key: str) -> Shape:
        return self._weights[_name_of(key)].shape

    def dtype(self, key: str) -> str:
        return "float32" if _name_of(key) in self._changes else self._weights[_name_of(key)].dtype

    def verify_box(self, key: str, box: Box) -> None:
        """Reading does."""

    def read(self, key: str, box: Box, out: Array, part_of: Box | None = None) -> None:
        weight, change = self._weights[_name_of(key)], self._changes.get(_name_of(key))
        weight.read(box, values := np.empty(box.shape, DTYPES[weight.dtype]))  # rounded as training had it
        out[...] = values if change is None else values.astype(np.float32) + change(box)


def _name_of(key: str) -> str:
    return key.removeprefix(model_key(""))


def _plain_weights(checkpoint: Checkpoint, base: Mapping[str, Reader]) -> Iterator[tuple[str, _Weight]]:
    for name, record in checkpoint.manifest.base.items():
        weight = _Weight(name, tuple(record.shape), record.dtype, base[name])
        yield from ((name_in_base(each), weight) for each in (name, *record.aliases))
    # A copy that PEFT has trained comes last, and takes the place of its original.
    for name, shape in sorted(checkpoint.shapes.items(), key=lambda pair: ".modules_to_save." in pair[0]):
        if name.rpartition(".")[2] not in FACTOR_KEYS and not _OF_PEFT.search(name):
            stored, read = checkpoint.stored_name(name), partial(reader_of(checkpoint, checked=True), name)
            yield name_in_base(name), _Weight(stored, shape, checkpoint.dtype(model_key(stored)), read)


def _of_ours(checkpoint: Checkpoint, tensor: Callable[[str], Array], settings: Json) -> Iterator[tuple[str, Change]]:
    for place in places_among(checkpoint.shapes):
        a, scale = f"{place.path}.{place.kind.a}", scale_of(settings, place.target)
        for weight, key in zip(place.kind.weights, place.kind.bs):
            b, name = f"{place.path}.{key}", f"{place.path}.{weight}"
            if place.is_of_experts:
                left, right = (b, a) if place.kind is DOWN else (a, b)
                yield name, partial(_of_experts, tensor, left, right, rank_of(settings, place.target), scale)
            else:
                yield name, partial(_product, tensor, a, b, scale, False)


def _of_peft(
    checkpoint: Checkpoint, tensor: Callable[[str], Array], settings: Json, weights: Mapping[str, _Weight]
) -> dict[str, Change]:
    shapes, changes = checkpoint.shapes, dict[str, Change]()
    left = dict.fromkeys(name for name in shapes if _OF_PEFT.search(name))
    for match in filter(None, map(_FIRST_OF_PEFT.fullmatch, list(left))):
        a, b, path = match[0], f"{match[1]}.lora_{match[2] or ''}B{match[3]}", name_in_base(match[1])
        bare = [name for name in weights if name.rpartition(".")[0] == path and _is_named(name, settings)]
        weight, straight = weights.get(f"{path}.weight"), (shapes[b][0], *shapes[a][1:])
        if weight and weight.shape in (straight, straight[::-1]):
            is_square = straight == straight[::-1]
            is_turned = weight.shape != straight or bool(match[2]) or (is_square and _lies_turned(path, weights))
            scale = scale_of(settings, next(iter(bare), path))
            changes[f"{path}.weight"] = partial(_product, tensor, a, b, scale, is_turned)
        elif len(stacks := [name for name in bare if weights[name].shape[1:] in (straight, straight[::-1])]) == 1:
            shape, scale = weights[stacks[0]].shape, scale_of(settings, stacks[0])
            if (turned := _lie_turned(path, weights) if straight == straight[::-1] else shape[1:] != straight) is None:
                continue
            changes[stacks[0]] = partial(_of_stack, tensor, a, b, shape[0], scale, turned)
        else:
            continue
        del left[a], left[b]
    if odd := [*left, *(key for key in odd_keys(settings) if key not in _BESIDE_THE_FACTORS)]:
        raise ValueError(
            f"Only plain LoRA is merged here, and this adapter has '{odd[0]}'. Export the "
            "adapter, and call PEFT's merge_and_unload."
        )
    return changes


def _is_named(parameter: str, settings: Json) -> bool:
    return any(f".{parameter}".endswith(f".{name}") for name in settings.get("target_parameters") or ())


def _lies_turned(path: str, weights: Mapping[str, _Weight]) -> bool:
    """Whether a square weight is [inputs, outputs], as in GPT-2. The biases of the other layers in its block show."""
    block = match[0] if (match := re.match(r".*?\.\d+\.", path)) else ""
    layers = [name.removesuffix(".bias") for name in weights if name.startswith(block) and name.endswith(".bias")]
    pairs = [(weights[f"{n}.weight"].shape, weights[f"{n}.bias"].shape) for n in layers if f"{n}.weight" in weights]
    return path in layers and any(len(shape) == 2 and shape[:1] != bias == shape[1:] for shape, bias in pairs)


def _lie_turned(path: str, weights: Mapping[str, _Weight]) -> bool | None:
    """The same for square experts. Gate and up together have twice as many outputs as down has inputs."""
    shapes = [each.shape[1:] for name, each in weights.items() if name.startswith(f"{path}.") and len(each.shape) == 3]
    for (rows, columns), other in itertools.permutations(shapes, 2):
        if other in ((2 * columns, rows), (columns, 2 * rows)):
            return other == (columns, 2 * rows)
    return None


def _of_stack(
    tensor: Callable[[str], Array], a: str, b: str, count: int, scale: float, is_turned: bool, box: Box
) -> Array:
    """transformers' experts: [experts, outputs, inputs], unless it is turned."""
    experts, *others = map(slice, *box)
    rows, columns = others[:: -1 if is_turned else 1]
    first, second = tensor(a).reshape(count, -1, tensor(a).shape[1]), tensor(b).reshape(len(tensor(b)), -1, count)
    change: Array = scale * (second[rows, :, experts].transpose(2, 0, 1) @ first[experts, :, columns])
    return change.transpose(0, 2, 1) if is_turned else change


def _product(tensor: Callable[[str], Array], a: str, b: str, scale: float, is_turned: bool, box: Box) -> Array:
    rows, *others = list(map(slice, *box))[:: -1 if is_turned else 1]
    second = tensor(b)[rows]
    change = scale * np.tensordot(second.reshape(second.shape[:2]), tensor(a)[(slice(None), *others)], 1)
    return change.T if is_turned else change


def _of_experts(tensor: Callable[[str], Array], left: str, right: str, rank: int, scale: float, box: Box) -> Array:
    """An expert's block of [hidden, inner] changes by left.T @ right."""
    hidden, (start, first), (stop, last) = tensor(left).shape[1], *box
    experts = [slice(e * rank, (e + 1) * rank) for e in range(start // hidden, -(-stop // hidden))]
    blocks = np.concatenate([tensor(left)[own].T @ tensor(right)[own, first:last] for own in experts])
    return np.asarray(scale * blocks[start % hidden :][: stop - start])
