"""The frameworks' own recompute and compiler, around and inside units."""

import pytest

import hyper_parallel as hp
from tests.fsdp.twins import *


def recomputed(function, x, reentrant):
    if is_torch():
        from torch.utils.checkpoint import checkpoint

        return checkpoint(function, x, use_reentrant=reentrant)
    return framework().recompute(function, x, use_reentrant=reentrant)


@pytest.mark.ranks(1, 2, links=LINKS)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "units",
    [[], ["layer"], ["layer.inner"], ["layer.inner.a", "layer.inner.b"], ["layer.inner.a.up", "layer.inner", "layer"]],
    ids=["root", "inside", "around", "around two", "nested"],
)
def test_recompute_gives_the_same_gradients_and_does_run_again(reentrant, units):
    def inner(self, x):
        self.runs.append(None)
        return squash(self.b(self.a(x)))

    def build():
        twice = net(inner, a=block(), b=block(3), runs=[])
        layer = net(lambda self, x: self.after(recomputed(self.inner, x, reentrant)), inner=twice, after=linear())
        return net(lambda self, x: self.head(self.layer(self.first(x))), first=linear(), layer=layer, head=linear())

    twins = Twins(build, units).train()
    assert len(twins.sharded.layer.inner.runs) == 6


@pytest.mark.ranks(2, backends=("torch",), links=LINKS)
def test_selective_checkpointing():
    import torch
    from torch.utils import checkpoint

    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.addmm.default])

    def forward(self, x):
        return self.head(
            checkpoint.checkpoint(lambda x: self.b(self.a(x)), x, use_reentrant=False, context_fn=contexts)
        )

    Twins(lambda: stack(forward)).train()


@pytest.mark.ranks(2, backends=("torch",), links=("gloo",), fresh=True)
def test_blocks_under_torch_compile():
    import torch

    for where in ("before", "after", "inside", "whole"):
        torch.compiler.reset()
        graphs = []

        def backend(graph, inputs, graphs=graphs):
            graphs.append(graph)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        twins = Twins(units=(), root=False)
        model = twins.sharded
        for block in (model.a, model.b):
            if where == "before":
                block.compile(backend=backend)
            elif where == "inside":
                block.forward = torch.compile(block.forward, backend=backend)
            hp.fully_shard(block)
            if where == "after":
                block.compile(backend=backend)
        hp.fully_shard(model)
        if where == "whole":
            model.compile(backend=backend)
        twins.train()
        assert any("linear" in graph.code for graph in graphs), where
        assert len(graphs) <= 6, where


@pytest.mark.ranks(1, 2, backends=("mindspore",), links=LINKS)
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_cells_own_recompute_method(when):
    twins = Twins(units=(), root=False)
    for cell in (twins.sharded.a, twins.sharded.b):
        if when == "before":
            cell.recompute()
        hp.fully_shard(cell)
        if when == "after":
            cell.recompute()
    hp.fully_shard(twins.sharded)
    twins.train()
