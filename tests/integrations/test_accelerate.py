"""accelerate's own loop on a sharded model, against the same loop under DDP."""

import pytest

import hyper_parallel as hp
from tests.integrations.common import *

pytestmark = ON_TORCH


class Loop:
    def __init__(self, model, layout, **options):
        import torch

        self.accelerator = new_accelerator(gradient_accumulation_steps=2, **options)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-2, eps=1e-3)
        loader = torch.utils.data.DataLoader(token_ids(4 * ROWS), batch_size=rows_a_rank(layout))
        steps = 6 * ROWS // rows_a_rank(layout)  # accelerate takes one for each batch of an update
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
        self.optimizer, self.scheduler = self.accelerator.prepare(optimizer, scheduler)  # before it knows the model
        self.loader, self.model = self.accelerator.prepare(loader, model)
        self.norms = []

    def epoch(self):
        for ids in self.loader:
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(ids, labels=ids).loss)
                if self.accelerator.sync_gradients:
                    self.norms.append(float(self.accelerator.clip_grad_norm_(self.model.parameters(), 0.5)))
                self.optimizer.step(), self.scheduler.step(), self.optimizer.zero_grad()
        return self


def trains_and_resumes(folder, layout):
    from safetensors.torch import load_file

    def build():
        return tiny(tie_word_embeddings=True)

    expected, found = Loop(build(), None).epoch(), Loop(laid_out(build(), layout), layout).epoch()
    found.accelerator.save_state(folder / "state")
    expected.accelerator.save_state(folder / "whole")
    expected.epoch(), found.epoch()
    assert found.norms == pytest.approx(expected.norms, rel=1e-4) and min(found.norms) > 0.5
    assert_same(found.model, expected.model)
    resumed = Loop(laid_out(build(), layout), layout)
    resumed.accelerator.load_state(folder / "state")
    assert_same(resumed.epoch().model, found.model, 0)

    if rows_a_rank(layout) == rows_a_rank(None):  # or the scheduler counts otherwise
        resumed = Loop(laid_out(build(), layout), layout)
        resumed.accelerator.load_state(folder / "whole")
        assert_same(resumed.epoch().model, expected.model)

    accelerator = found.accelerator
    assert_same(accelerator.get_state_dict(found.model), expected.model)
    accelerator.save_model(found.model, folder / "ours")
    expected.accelerator.save_model(expected.model, folder / "ddp")
    accelerator.wait_for_everyone()
    assert_same(*(load_file(folder / name / "model.safetensors") for name in ("ours", "ddp")))
    accelerator.unwrap_model(found.model).save_pretrained(folder / "hub", is_main_process=accelerator.is_main_process)
    assert_same(reopened(folder / "hub"), expected.model)


@pytest.mark.parametrize("layout", [{"dp": 2}, {"cp": 2}, {"pp": 2}], ids=str)
def test_a_loop_trains_saves_and_resumes_as_under_ddp(run, layout):
    run(trains_and_resumes, layout)


def sharded_by_hand(folder):
    import torch

    model, seen = tiny(), []
    for module in (*model.model.layers, model):
        hp.fully_shard(module)
    model.lm_head.register_forward_hook(lambda module, args, output: seen.append(output.dtype))
    expected, found = (Loop(each, None, mixed_precision="bf16").epoch() for each in (tiny(), model))
    assert set(seen) == {torch.bfloat16}
    assert_same(found.model, expected.model, 2e-4)
    ids = token_ids(2)
    with found.accelerator.no_sync(model):
        output = model(ids, labels=ids)
        output.loss.backward()
    assert output.logits.dtype == torch.float32 and all(p.grad is None for p in model.parameters())
    found.accelerator.unwrap_model(model, keep_fp32_wrapper=False).forward(ids)
    assert seen[-1] == torch.float32


def test_a_model_with_only_fully_shard_gets_autocast_and_no_sync(run):
    run(sharded_by_hand)


def beside_a_plain_model(folder):
    import torch

    accelerator = new_accelerator(project_dir=str(folder))
    accelerator.project_configuration.automatic_checkpoint_naming = True
    plain, sharded = torch.nn.Linear(2, 2), hp.parallelize(tiny())
    optimizers = [torch.optim.AdamW(model.parameters()) for model in (plain, sharded)]
    wrapped, *_ = accelerator.prepare(plain, sharded, *optimizers)
    assert isinstance(wrapped, torch.nn.parallel.DistributedDataParallel)
    counts, before = [], [weights(plain), weights(sharded)]
    accelerator.register_save_state_pre_hook(lambda models, states, _: counts.extend((len(models), len(states))))
    accelerator.save_state()
    with torch.no_grad():
        plain.weight.zero_(), sharded.lm_head.weight.zero_()
    accelerator.load_state()
    assert counts == [2, 1]
    assert_same(plain, before[0], 0), assert_same(sharded, before[1], 0)


def test_a_plain_model_beside_it_keeps_ddp_and_its_own_files(run):
    run(beside_a_plain_model)


def counts_twins_once(folder, layout):
    import torch
    from torch.utils.data import DataLoader, IterableDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(8))

    torch.manual_seed(hp.get_rank())
    accelerator, size, model = new_accelerator(), layout.get("dp", 1), laid_out(tiny(), layout)
    index = mesh_of(layout).get_local_rank("dp") if size > 1 else 0
    _, shuffled, stream = accelerator.prepare(model, DataLoader(range(7), 2, True), DataLoader(Stream(), 2))
    assert (accelerator.num_processes, accelerator.process_index) == (size, index)
    for loader, count in (shuffled, 7), (stream, 8):
        for gather in (lambda rows: rows), (lambda rows: rows.tolist()):
            seen = [int(row) for rows in loader for row in accelerator.gather_for_metrics(gather(rows))]
            assert sorted(seen) == list(range(count))
    own = torch.cat(list(shuffled))
    torch.distributed.all_gather(everyone := [own.clone() for _ in range(hp.get_world_size())], own)
    assert len({tuple(rows.tolist()) for rows in everyone}) == size
    assert accelerator.reduce(torch.tensor(3), "sum") == 3 * size
    with accelerator.split_between_processes(list(range(size))) as part:
        assert part == [index]

    late = new_accelerator()
    late.prepare(DataLoader(range(7)))
    with pytest.raises(ValueError, match="Prepare the model first"):
        late.prepare(model)


def test_ranks_with_the_same_rows_count_once(run):
    run(counts_twins_once, {"tp": 2})
