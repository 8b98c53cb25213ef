"""A strategy for Lightning Fabric."""

from __future__ import annotations

import base64
import contextlib
import io
import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch

from hyper_parallel.checkpoint.load import load_checkpoint
from hyper_parallel.checkpoint.reader import Checkpoint
from hyper_parallel.checkpoint.save import save_checkpoint
from hyper_parallel.core.axes import Axes
from hyper_parallel.core.objects import ObjectCollectives
from hyper_parallel.dtensor import DeviceMesh, init_device_mesh
from hyper_parallel.errors import CheckpointMismatchError, UsageError
from hyper_parallel.fsdp.policies import MixedPrecisionPolicy
from hyper_parallel.integrations import private
from hyper_parallel.integrations.saving import meet, whole_state
from hyper_parallel.integrations.sharded import (
    FROM_DDP,
    DataRanks,
    is_sharded,
    parallelized,
    refuse_stages,
    stages_around,
    without_gradient_sync,
)
from hyper_parallel.optim.clip import clip_grad_norm_
from hyper_parallel.runtime import barrier, get_world_size

__all__ = ["ShardedStrategy"]

_FULL_PRECISION = MixedPrecisionPolicy()


class ShardedStrategy(private.require("lightning_fabric.strategies.DDPStrategy")):  # type: ignore[misc]
    """`fabric.setup` gives a model to `parallelize`, unless it is sharded already.

    `world_size`, `global_rank`, samplers, gathers and sums count the ranks that differ only in tp, cp or pp once.

    Args:
        mesh: A mesh, or the sizes of one by name, such as `{"dp": 4, "tp": 2}` (default: shard over all ranks).
        recompute, mp_policy, reshard_after_forward: For `parallelize`.
        kwargs: For Fabric's `DDPStrategy`, such as `timeout`.
    """

    def __init__(
        self,
        mesh: DeviceMesh | Mapping[str, int] | None = None,
        *,
        recompute: str = "off",
        mp_policy: MixedPrecisionPolicy = _FULL_PRECISION,
        reshard_after_forward: bool = True,
        **kwargs: Any,
    ) -> None:
        self.mesh, self._has_dealt_rows = mesh, False
        self._data: DataRanks | None = None
        self._of_other_stages = weakref.WeakValueDictionary[int, Any]()
        self._options = {"recompute": recompute, "mp_policy": mp_policy, "reshard_after_forward": reshard_after_forward}
        super().__init__(**kwargs)
        private.check(self, "lightning_fabric", private.SYNC_CONTROL)
        setattr(self, private.SYNC_CONTROL, _SyncControl())

    @property
    def _with_twins(self) -> DataRanks | None:
        return self._data if self._data and self._data.twins > 1 else None

    @property
    def world_size(self) -> int:
        return self._with_twins.size if self._with_twins else int(super().world_size)

    @property
    def global_rank(self) -> int:
        return self._with_twins.index if self._with_twins else int(super().global_rank)

    @property
    def is_global_zero(self) -> bool:
        return bool(super().global_rank == 0)

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int]:
        self._has_dealt_rows = True
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    def setup_environment(self) -> None:
        self._data = None  # it starts torch.distributed with the ranks of the whole job
        super().setup_environment()
        if self.mesh is None or isinstance(self.mesh, Mapping):
            sizes = self.mesh or {"dp": get_world_size()}
            self.mesh = init_device_mesh(self.root_device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        self._data = DataRanks.along(Axes.of(self.mesh))

    def module_to_device(self, module: Any) -> None:
        """Sharding moves it, a part at a time."""

    def setup_module(self, module: Any) -> Any:
        if not is_sharded(module):
            assert isinstance(self.mesh, DeviceMesh)
            before = {id(parameter): parameter for parameter in module.parameters()}
            module = parallelized(module, self.mesh, **self._options)
            self._of_other_stages |= {key: before[key] for key in before.keys() - set(map(id, module.parameters()))}
        data = DataRanks.of(module).joined(self._data)
        if data.twins > 1 and data is not self._data and self._has_dealt_rows:
            raise UsageError(
                "A loader was set up before this model, and so gives different rows to ranks that differ only in tp or "
                "cp. Set the model up first, or give its mesh to ShardedStrategy."
            )
        self._data = data
        return module

    def setup_optimizer(self, optimizer: Any) -> Any:
        for group in optimizer.param_groups:  # Fabric's users build it before the model is split
            kept = [id(parameter) not in self._of_other_stages for parameter in group["params"]]
            for key in group.keys() & {"params", "param_names"}:
                group[key][:] = itertools.compress(group[key], kept)
        return super().setup_optimizer(optimizer)

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        if self._data:
            barrier()  # ours names a rank that is doing something else
        super().barrier(*args, **kwargs)

    def all_gather(self, tensor: Any, group: Any = None, sync_grads: bool = False) -> Any:
        gathered = super().all_gather(tensor, group, sync_grads)
        return self._with_twins.kept(gathered) if self._with_twins and _is_world(group) else gathered

    def all_reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_sum = reduce_op is None or str(reduce_op).lower().endswith("sum")
        data = self._with_twins
        if data and is_sum and _is_world(group) and torch.is_tensor(tensor) and 0 not in data.ranks:
            tensor.detach().zero_()  # Fabric reduces in place
        return super().all_reduce(tensor, group, reduce_op)

    def clip_gradients_norm(
        self, module: Any, optimizer: Any, max_norm: float, norm_type: float = 2.0, error_if_nonfinite: bool = True
    ) -> Any:
        self.precision.unscale_gradients(optimizer)
        parameters = list(self.precision.main_params(optimizer))
        return clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, pp_mesh=stages_around(module))

    def get_module_state_dict(self, module: Any) -> dict[str, Any]:
        return whole_state(module, "Fabric's state_dict")

    def save_checkpoint(
        self,
        path: str | os.PathLike[str],
        state: dict[str, Any],
        storage_options: object = None,
        filter: dict[str, Callable[[str, Any], bool]] | None = None,
    ) -> None:
        """To a folder, which `hyper_parallel.load_checkpoint` reads too. Entries other than models are rank 0's."""
        models, optimizers, others = _divided(state)
        if storage_options is not None or (filter or {}).keys() - others.keys():
            raise UsageError(
                "ShardedStrategy saves whole models and optimizers to a folder, so it takes no storage_options, and no "
                "filter for those. Put only the modules to save into the state."
            )
        meet("fabric.save")
        if not (models or optimizers):
            return super().save_checkpoint(path, state, filter=filter)  # type: ignore[no-any-return]
        torch.save(self._convert_stateful_objects_in_state(others, filter=filter or {}), buffer := io.BytesIO())
        extra = {
            "models": list(models),
            "optimizers": list(optimizers),
            "others": base64.b64encode(buffer.getvalue()).decode(),
        }
        save_checkpoint(_path_of_first(path), models, list(optimizers.values()), extra=extra)

    def load_checkpoint(
        self, path: str | os.PathLike[str], state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """A file, as other strategies write, is read whole on every rank."""
        if not os.path.isdir(path := _path_of_first(path)):
            for model in _divided(state if isinstance(state, dict) else {"": state})[0].values():
                refuse_stages(model, *FROM_DDP)
            return super().load_checkpoint(path, state, strict, weights_only)  # type: ignore[no-any-return]
        extra, state = Checkpoint(path).extra, state or {}
        if not (isinstance(extra, dict) and "others" in extra and isinstance(state, dict)):
            raise UsageError(
                f"Fabric loads a folder only if fabric.save wrote it, and into a dict. "
                f"For {path}, use hyper_parallel.load_checkpoint."
            )
        saved = torch.load(io.BytesIO(base64.b64decode(extra["others"])), "cpu", weights_only=weights_only)
        present = {*extra["models"], *extra["optimizers"], *saved}
        if strict and (missing := [key for key in state if key not in present]):
            raise KeyError(f"{path} has no {', '.join(map(repr, missing))}. Pass strict=False to load the rest.")
        models, optimizers, others = _divided({key: value for key, value in state.items() if key in present})
        if models or optimizers:
            is_all = set(models) == set(extra["models"]) and len(optimizers) in (0, len(extra["optimizers"]))
            result = load_checkpoint(
                path, models, list(optimizers.values()) or None, strict=strict and is_all, rng=False
            )
            if strict and result.missing_keys:
                raise CheckpointMismatchError(f"{path} has no {', '.join(result.missing_keys[:5])}.")
        for key, value in others.items():
            if hasattr(value, "load_state_dict"):
                value.load_state_dict(saved.pop(key))
            else:
                state[key] = saved.pop(key)
        return dict(saved)


class _SyncControl:
    def no_backward_sync(self, module: Any, enabled: bool) -> contextlib.AbstractContextManager[None]:
        return without_gradient_sync(module) if enabled else contextlib.nullcontext()


def _path_of_first(path: str | os.PathLike[str]) -> str:
    """Fabric's own broadcast would unpickle it."""
    return str(ObjectCollectives("agreeing on a checkpoint's path").on_first(lambda: os.fspath(path)))


def _divided(state: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    models = {key: value for key, value in state.items() if isinstance(value, torch.nn.Module)}
    optimizers = {key: value for key, value in state.items() if isinstance(value, torch.optim.Optimizer)}
    return models, optimizers, {key: value for key, value in state.items() if key not in models | optimizers}


def _is_world(group: object) -> bool:
    return group is None or group is torch.distributed.group.WORLD
