"""One part of a model, and its place in the pipeline."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext

from hyper_parallel.core.grads import take_gradient
from hyper_parallel.core.params import FEEDS_A_STAGE
from hyper_parallel.dtensor.mesh import as_mesh, is_mesh
from hyper_parallel.platform import Group, Module, Tensor, autograd, memory, modules, platform_for
from hyper_parallel.platform.common.comm import as_group
from hyper_parallel.platform.common.walk import named_parameters

MOST_STAGES = 100_000


class PipelineStage:
    """The first stage is called with a micro-batch, and each later one with what the one before it returned: a
    tensor, or a tuple of tensors and Nones. Shapes and dtypes are found at run time.

    Args:
        device: Where tensors between stages live. By default the group's device, else that of the parameters.
        group: The pipeline's ranks: a group, a 1-D mesh or a torch.distributed group. By default all ranks.
        tied_weights: A label for each weight that other stages hold a copy of, and that parameter's name in
            `submodule`. Copies with one label start from the earliest stage's values and get the same gradient.
            The schedule looks for further ties, unless this is `{}`.
        input_args: Ignored, as is `output_args`. torch takes examples of a stage's tensors there.
        auxiliary_loss: Called after each forward. The scalar that it returns, if any, is added to that micro-batch's
            loss.
    """

    def __init__(
        self,
        submodule: Module,
        stage_index: int,
        num_stages: int,
        device: object = None,
        input_args: object = None,
        output_args: object = None,
        *,
        group: object = None,
        tied_weights: Mapping[str, str] | None = None,
        auxiliary_loss: Callable[[], Tensor | None] | None = None,
    ) -> None:
        self.platform = platform_for(submodule)
        if not (type(stage_index) is type(num_stages) is int and 0 <= stage_index < num_stages <= MOST_STAGES):
            raise ValueError(
                f"stage_index must lie from 0 to num_stages - 1, of {MOST_STAGES:,} stages at most, not be "
                f"{stage_index!r} of {num_stages!r}."
            )
        if auxiliary_loss is not None and not callable(auxiliary_loss):
            raise TypeError(f"auxiliary_loss must be a function that returns the loss, not {type(auxiliary_loss)}.")
        if not isinstance(tied_weights or {}, Mapping):
            raise TypeError("tied_weights maps labels to parameter names, as in {'embedding': 'head.weight'}.")
        self.submod, self.stage_index, self.num_stages = submodule, stage_index, num_stages
        self.tied_weights, self.auxiliary_loss = dict(tied_weights or {}), auxiliary_loss
        self._around_forward: Callable[[int], AbstractContextManager[object]] = nullcontext  # takes the micro-batch
        self.names_its_ties = tied_weights is not None
        self.group = self._find_group(group, device)
        self.tied_parameters()
        vars(submodule)[FEEDS_A_STAGE] = not self.is_last

    @property
    def is_first(self) -> bool:
        return self.stage_index == 0

    @property
    def is_last(self) -> bool:
        return self.stage_index == self.num_stages - 1

    def parameters(self) -> list[Tensor]:
        """The trainable parameters, in the framework's own order."""
        return [p for _, p in named_parameters(modules, self.submod) if autograd.requires_grad(p)]

    def take_gradients(self) -> tuple[Tensor | None, ...]:
        """What the steps since the last call have added up, for each of `parameters()`. The sums start again.

        A parameter with no gradient gets what its framework would give it: None on torch, zeros on MindSpore.
        """
        return tuple(map(self.take_gradient, self.parameters()))

    def take_gradient(self, parameter: Tensor) -> Tensor | None:
        return take_gradient(parameter)

    def tied_parameters(self) -> dict[str, Tensor]:
        """By label. They are looked up anew, since sharding may replace a parameter."""
        if not self.tied_weights:
            return {}
        table = dict(named_parameters(modules, self.submod, repeats=True))
        for name in self.tied_weights.values():
            if not isinstance(name, str) or name not in table:
                raise ValueError(
                    f"tied_weights: stage {self.stage_index} has no parameter named {name!r:.80}. Use a name such as "
                    f"{', '.join(map(repr, list(table)[:3]))}."
                )
        return {str(label): table[name] for label, name in self.tied_weights.items()}

    def __repr__(self) -> str:
        return f"PipelineStage({type(self.submod).__name__}, {self.stage_index}, {self.num_stages})"

    def _find_group(self, group: object, device: object) -> Group:
        if is_mesh(group):
            group = as_mesh(group).get_group()
        if device is None:
            found = [memory.device_of(p) for _, p in named_parameters(modules, self.submod)]
            fallback = found[0] if found and found[0] != "meta" else self.platform.device.available()[0]
            device = getattr(group, "device_type", fallback)
        device_type = str(device).partition(":")[0].lower().replace("ascend", "npu")
        result = as_group(self.platform.comm, group, device_type)
        if result.device_type != device_type:
            raise ValueError(f"The stage's device is {device_type!r}, but its group is on {result.device_type!r}.")
        return result
