"""Tensor parallel under MindSpore's automatic mixed precision."""

import contextlib
import os

import numpy as np
import pytest

import hyper_parallel as hp
from tests.tensor_parallel.compare import assert_near, randomize, sgd_step
from tests.tensor_parallel.test_styles import line


@pytest.mark.ranks(2, backends=("mindspore",))
def test_level_o1_may_come_before_or_after_the_plan(platform, device, tmp_path):
    from mindspore import amp

    from tests.tensor_parallel.amp_cells import Net

    def split(net):
        styles = dict.fromkeys(("table", "mlp.down"), hp.RowwiseParallel())
        return hp.parallelize_module(net, line(device), styles | {"mlp.[ug]*": hp.ColwiseParallel()})

    def cast(net):
        with contextlib.ExitStack() as stack:  # it leaves its source in the working directory
            stack.callback(os.chdir, os.getcwd())
            os.chdir(tmp_path)
            return amp.auto_mixed_precision(net, "O1")

    ids = platform.memory.from_numpy(np.arange(8).reshape(2, 4), device)
    nets = cast(randomize(Net())), cast(split(randomize(Net()))), split(cast(randomize(Net())))
    for _ in range(3):
        (expected, expected_grads), *others = (sgd_step(n, lambda n=n: (n(ids) ** 2).mean(), 0.1) for n in nets)
        for loss, grads in others:
            assert_near(loss, expected, "the loss", 3e-3)
            assert (grads["mlp.up.weight"] == np.float16(grads["mlp.up.weight"])).all()  # it was computed in 16 bits
            for name, grad in expected_grads.items():
                assert_near(grads[name], grad, name, 1e-2)
    with pytest.raises(TypeError, match="before fully_shard"):
        cast(hp.fully_shard(Net(), mesh=line(device)))
