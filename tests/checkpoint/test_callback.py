"""MindSpore's `Model.train` on shards, stopped and resumed, against one process."""

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel.checkpoint import CheckpointCallback, list_checkpoints

X, Y = np.random.default_rng(0).standard_normal((2, 5, 6, 3), np.float32)  # five batches an epoch


def run(*callbacks, sharded=True, stop=None, wrapped=False, initial_epoch=0):
    import mindspore
    from mindspore import nn

    class Watch(mindspore.train.Callback):
        def on_train_step_end(self, run_context):
            losses.append(float(run_context.original_args().net_outputs))
            if len(losses) == stop:
                raise KeyboardInterrupt

    np.random.seed(0)
    network, losses = nn.SequentialCell(nn.Dense(3, 5), nn.Tanh(), nn.Dense(5, 3)), []
    own = slice(hp.get_rank(), None, hp.get_world_size()) if sharded else slice(None)
    optimizer = nn.Adam((hp.fully_shard(network) if sharded else network).trainable_params(), 0.05, eps=1e-3)
    if wrapped:
        model = mindspore.train.Model(nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer))
    else:
        model = mindspore.train.Model(network, nn.MSELoss(), optimizer)
    rows = [(x[own], y[own]) for x, y in zip(X, Y)]
    data = mindspore.dataset.GeneratorDataset(rows, ["x", "y"], shuffle=False, python_multiprocessing=False)
    model.train(2, data, [*callbacks, Watch()], initial_epoch=initial_epoch)
    return {name: value.asnumpy() for name, value in hp.full_state_dict(network).items()}, losses


@pytest.mark.ranks(1, 2, backends=("mindspore",))
def test_a_resumed_run_ends_as_one_process_does(tmp_path):
    expected, _ = run(sharded=False)
    for name, options in {"again": {}, "later": {"initial_epoch": 1, "wrapped": True}}.items():
        with pytest.raises(KeyboardInterrupt):
            run(CheckpointCallback(tmp_path / name, 3, 2), stop=8)
        found, losses = run(callback := CheckpointCallback(tmp_path / name, 3, 2), **options)
        assert callback.resumed_step == 6 and len(set(losses)) == 1 + 4
        assert [path.name for path in list_checkpoints(tmp_path / name)] == ["step-00000009", "step-00000010"]
        for key, values in expected.items():
            np.testing.assert_allclose(found[key], values, atol=1e-5, err_msg=key)
    with pytest.raises(FileExistsError, match="from an earlier run"):
        run(CheckpointCallback(tmp_path / "again", 3, resume=False))
    with pytest.raises(ValueError, match="save_checkpoint_steps must be"):
        CheckpointCallback(tmp_path, 0)
