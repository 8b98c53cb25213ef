"""Fabric's own loop under our strategy, against the same loop under DDP."""

import pytest

import hyper_parallel as hp
from tests.integrations.common import *

pytestmark = ON_TORCH


class Loop:
    def __init__(self, layout):
        import torch
        from lightning_fabric import Fabric

        strategy = hp.integrations.fabric.ShardedStrategy(layout) if layout else "ddp"
        self.fabric = fabric = Fabric(accelerator="cpu", devices=hp.get_world_size(), strategy=strategy)
        fabric.launch()
        self.loader = fabric.setup_dataloaders(torch.utils.data.DataLoader(token_ids(4 * ROWS), rows_a_rank(layout)))
        optimizer = torch.optim.AdamW((model := tiny()).parameters(), 1e-2, eps=1e-3)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
        self.model, optimizer = fabric.setup(model, optimizer)
        self.state, self.norms = {"model": self.model, "optimizer": optimizer, "scheduler": scheduler, "step": 0}, []

    def epoch(self):
        fabric, (model, optimizer, scheduler, _) = self.fabric, self.state.values()
        for index, ids in enumerate(self.loader):
            with fabric.no_backward_sync(model, enabled=index % 2 == 0):
                fabric.backward(model(ids, labels=ids).loss)
            if index % 2:
                self.norms.append(float(fabric.clip_gradients(model, optimizer, max_norm=0.5)))
                optimizer.step(), scheduler.step(), optimizer.zero_grad()
                self.state["step"] += 1
            elif isinstance(model.module, hp.FSDPModule) and not stages_around(model.module):
                assert all(parameter.grad is None for parameter in model.parameters())
        return self


def trains_and_resumes(folder, layout):
    import torch

    expected, found = Loop(None).epoch(), Loop(layout).epoch()
    for name, loop in ("ddp", expected), ("ours", found):
        loop.fabric.save(folder / f"fabric-{name}", loop.state | {"note": torch.ones(2)})
        loop.epoch()
    assert found.norms == pytest.approx(expected.norms, rel=1e-4) and min(found.norms) > 0.5
    assert_same(found.model, expected.model)
    for name, tolerance in ("ours", 0), ("ddp", 2e-5):
        resumed = Loop(layout)
        if name == "ddp" and "pp" in layout:
            with pytest.raises(ValueError, match="split by pp"):
                resumed.fabric.load(folder / "fabric-ddp", resumed.state)
            continue
        assert list(resumed.fabric.load(folder / f"fabric-{name}", resumed.state)) == ["note"]
        assert_same(resumed.epoch().model, found.model, tolerance)
        assert resumed.state["step"] == 4
    with pytest.raises(KeyError, match="has no 'other'"):
        found.fabric.load(folder / "fabric-ours", {"model": found.model, "other": 1})

    fabric, size = found.fabric, layout.get("dp", 1)
    assert fabric.world_size == size and fabric.is_global_zero == (hp.get_rank() == 0)
    assert fabric.all_gather(torch.tensor(fabric.global_rank)).tolist() == list(range(size))
    assert fabric.all_reduce(torch.tensor(3.0), reduce_op="sum") == 3 * size
    assert fabric.all_reduce(torch.tensor(3.0)) == 3


@pytest.mark.parametrize("layout", [{"dp": 2}, {"cp": 2}, {"pp": 2}], ids=str)
def test_a_loop_trains_saves_and_resumes_as_under_ddp(run, layout):
    run(trains_and_resumes, layout)
