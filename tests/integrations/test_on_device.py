"""The tools on the simulated accelerator, over its own torch.distributed backend."""

import contextlib

from tests import simulator
from tests.harness import links
from tests.harness.rank import simulate
from tests.integrations.common import *
from tests.integrations.test_trainer import trained

pytestmark = [*ON_TORCH, pytest.mark.skipif(not links.exists("simulated-cuda", "torch"), reason="no simulator")]


def all_gather(pieces, own):
    """The simulator has only the flat one, and Trainer gathers its logs into a list."""
    import torch

    torch.distributed.all_gather_single(flat := own.new_empty(len(pieces) * own.numel()), own.flatten())
    for piece, values in zip(pieces, flat.chunk(len(pieces))):
        piece.copy_(values.view_as(piece))


def on_device(folder):
    import accelerate
    import torch

    start(folder / "store", "nccl")
    accelerator, model = accelerate.Accelerator(gradient_accumulation_steps=2), hp.parallelize(tiny())
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), fused=True))
    ids = token_ids(2).to(accelerator.device)

    def step(enter, backward, clip):
        for _ in range(2):
            with enter(model):
                backward(model(ids, labels=ids).loss)
        clip(model.parameters(), 1.0), optimizer.step(), optimizer.zero_grad()

    bare = simulator.measure(lambda: step(contextlib.nullcontext, torch.Tensor.backward, hp.clip_grad_norm_))
    tool = simulator.measure(lambda: step(accelerator.accumulate, accelerator.backward, accelerator.clip_grad_norm_))
    assert tool.syncs.total() <= bare.syncs.total() and not tool.faults, tool

    torch.distributed.all_gather = all_gather
    options = {"use_cpu": False, "dataloader_pin_memory": False}
    found = trained(tiny(), folder / "ours", {"dp": 2}, **options)
    assert {parameter.device.type for parameter in found.model.parameters()} == {"cuda"}
    resumed = trained(tiny(), folder / "again", {"dp": 2}, folder / "ours/checkpoint-2", **options)
    assert_same(resumed.model, reopened(folder / "ours/checkpoint-4"), 0)
    assert_moved(found.model, tiny())
    simulator.finish()


def test_accelerate_adds_no_sync_and_a_trainer_resumes(pool, backend, tmp_path, request):
    if request.config.getoption("no_simulator"):
        pytest.skip("no simulator")
    with contextlib.closing(pool.fresh(backend, 2, **ENVIRONMENT | {"ACCELERATE_USE_CPU": "false"})) as job:
        job.run(simulate, "simulated-cuda")
        job.run(on_device, tmp_path)
