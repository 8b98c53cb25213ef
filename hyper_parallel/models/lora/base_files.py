"""Finds, in a model's files, the frozen weights that a checkpoint has left out."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.checkpoint.base import fingerprint, refuse_changed
from hyper_parallel.checkpoint.boxes import Box
from hyper_parallel.errors import CheckpointMismatchError
from hyper_parallel.models.huggingface.expert_files import Readable
from hyper_parallel.models.huggingface.hub_layout import HubLayout, key_among, name_in_base
from hyper_parallel.models.lora.merging import Reader


def base_readers(checkpoint: Checkpoint, files: Mapping[str, Readable], layout: HubLayout | None) -> dict[str, Reader]:
    """For those that lie there as they are in the model. transformers puts some together from several."""
    keys = {view.how: key for key, view in layout.views.items() if view.kind == "stored"} if layout else None
    base, readers = checkpoint.manifest.base, dict[str, Reader]()
    twins = dict[object, list[str]]()  # the files have a tie once, and two pipeline stages twice
    for name, record in base.items():
        twins.setdefault((record.fingerprint, *record.shape), []).extend((name, *record.aliases))
    for name, record in base.items():
        names = map(name_in_base, (name, *record.aliases, *twins[(record.fingerprint, *record.shape)]))
        candidates = (key_among(each if keys is None else keys.get(each, ""), files) for each in names)
        if key := next(filter(None, candidates), None):
            if (shape := files[key].tensors[key].shape) != tuple(record.shape):
                raise CheckpointMismatchError(
                    f"{checkpoint.path} was trained on a base whose '{key}' has shape {tuple(record.shape)}, not "
                    f"{shape}. Use that base."
                )
            readers[name] = partial(files[key].read, key)
    return readers


def check_base(checkpoint: Checkpoint, readers: Mapping[str, Reader]) -> None:
    base = checkpoint.manifest.base
    wholes = {name: (Box.whole(tuple(base[name].shape)), base[name].dtype) for name in readers}
    refuse_changed({name: fingerprint(read, *wholes[name]) for name, read in readers.items()}, base, checkpoint.path)
