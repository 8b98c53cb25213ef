"""A user's script. `scripts/check_install.sh` has mypy check it against the installed package."""

import torch
from torch import nn
from typing_extensions import assert_type

import hyper_parallel as hp


class Net(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.down(self.up(x))
        return output


def main() -> None:
    mesh = hp.init_device_mesh("cpu", (hp.get_world_size(), 1), mesh_dim_names=("dp", "tp"))
    with hp.init_empty_weights():
        model = hp.parallelize_module(Net(), mesh["tp"], {"up": hp.ColwiseParallel(), "down": hp.RowwiseParallel()})
    model = assert_type(hp.checkpoint_wrapper(assert_type(model, Net)), Net)
    policy = hp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype="float32")
    assert_type(hp.materialize(hp.fully_shard(model, mesh=mesh["dp"], mp_policy=policy)), Net)
    assert isinstance(model, hp.FSDPModule)
    model.set_requires_gradient_sync(True)
    optimizer = hp.AdamW(model.parameters())
    model(torch.ones(2, 4)).sum().backward()
    print(float(hp.clip_grad_norm_(model.parameters(), 1.0)), hp.full_tensor(model.up.weight).shape)
    optimizer.step()
    hp.save_checkpoint("checkpoint", model, optimizer)


if __name__ == "__main__":
    main()
