"""How transformers stores a model's weights. A run records it, so that its export needs no transformers."""

from __future__ import annotations

import base64
import json
import re
import zlib
from collections.abc import Collection, Mapping
from typing import NamedTuple

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.checkpoint.manifest import model_key
from hyper_parallel.models.huggingface.views import ReadStored, View
from hyper_parallel.transport.arrays import Array
from hyper_parallel.transport.wire import Json

PRIVATE = "_hyper_parallel_"  # keys that are in a config until it is written
LAYOUT = f"{PRIVATE}layout"
_WRAPPING = re.compile(r"^base_model\.model\.|\.base_layer|\.original_module|\.modules_to_save\.[^.]+")


class HubLayout(NamedTuple):
    views: Mapping[str, View]  # each key of the files, from the model's names
    ties: Mapping[str, str]  # the names that transformers fills from others
    buffers: Collection[str]

    @staticmethod
    def of(config: Json) -> HubLayout | None:
        if LAYOUT not in config:
            return None
        views, ties, buffers = json.loads(zlib.decompress(base64.b64decode(config[LAYOUT])))
        return HubLayout({key: View.from_json(view) for key, view in views.items()}, ties, buffers)

    def encoded(self) -> str:
        """With many experts, it is megabytes of nearly the same."""
        return base64.b64encode(zlib.compress(json.dumps(self).encode())).decode()


def as_stored(checkpoint: Checkpoint, names: Collection[str], layout: HubLayout | None) -> dict[str, View]:
    """Some tensors of a checkpoint, by their keys in the files. Those that the layout does not fit keep their names."""
    shapes = checkpoint.shapes
    own = {name_in_base(name): View("stored", shapes[name], name) for name in names}
    views, left = {}, dict(own)
    for key, view in layout.views.items() if layout else ():
        leaves = list(view.leaves())
        if all(leaf.how in own and (leaf is view or leaf.shape == own[leaf.how].shape) for leaf in leaves):
            views[key] = _with_leaves(view, own)
            for leaf in leaves:
                left.pop(leaf.how, None)
    return views | left


def reader_of(checkpoint: Checkpoint, *, checked: bool = False) -> ReadStored:
    def read(name: str, box: Box, out: Array) -> None:
        key = model_key(checkpoint.stored_name(name))
        if checked:
            checkpoint.verify_box(key, box)
        checkpoint.read(key, box, out, part_of=Box.whole(checkpoint.shape(key)))

    return read


def dtype_of(checkpoint: Checkpoint, view: View) -> str:
    return checkpoint.dtype(model_key(checkpoint.stored_name(next(view.leaves()).how)))


def key_among(key: str, files: Collection[str]) -> str | None:
    """A file saved from a model without its head lacks the first part of each name."""
    return next((each for each in (key, key.partition(".")[2]) if each in files), None)


def name_in_base(name: str) -> str:
    """Without what PEFT adds to it."""
    return _WRAPPING.sub("", name)


def _with_leaves(view: View, leaves: Mapping[str, View]) -> View:
    if view.kind == "stored":
        return leaves[view.how]
    return view._replace(inputs=tuple(_with_leaves(each, leaves) for each in view.inputs))
