"""A framework's own dropout draws the same masks on any number of data-parallel ranks."""

from dataclasses import replace

import pytest

import hyper_parallel as hp
from hyper_parallel.models import Llama, ModelSpec
from hyper_parallel.models.llama_spec import LlamaSpec
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.run_files import read_metrics
from tests.native import native
from tests.trainer.runs import assert_same_curves, assert_same_gradients, every_gradient, small_config
from tests.trainer.test_own_model import native_spec

SHORT = {"train.max_steps": 3, "train.optimizer.eps": 1e-3}


def native_gradients(config):
    return every_gradient(config, model_spec=native_spec(hp.get_platform()))


def train_native(config, stop_after):
    return Trainer(config, model_spec=native_spec(hp.get_platform())).run(stop_after)


def test_in_a_model_of_ones_own(on_all_ranks, on_ranks, tmp_path, backend):
    config = small_config(tmp_path, SHORT | {"train.global_batch_size": 8})
    expected = on_ranks(backend, 1, native_gradients, config)
    assert_same_gradients(on_all_ranks(backend, 3, native_gradients, config), expected)
    for step, ranks in enumerate((3, 1, 2), 1):
        on_ranks(backend, ranks, train_native, config, step)
    assert_same_curves(read_metrics(tmp_path / "run"), expected)


@pytest.mark.ranks(1)
def test_each_micro_batch_has_masks_of_its_own(platform):
    config = Config().with_values({"train.device": "cpu", "data.max_seq_len": 64})
    trainer = Trainer(config, resume=False, model_spec=native_spec(platform))
    batch = trainer.batches.at(1)
    places = [each.place for step in (1, 2) for each in trainer.batches.at(step).micro_batches]
    copies = [replace(batch, micro_batches=[replace(batch.micro_batches[0], place=place)]) for place in places]
    assert len({trainer.gradients(each)[0] for each in copies}) == len(places) == 16


@pytest.mark.ranks(1)
def test_a_variant_of_llama_and_an_auxiliary_loss_are_seeded_too(platform):
    drop = native(platform).dropout(0.5)

    class Dropping(Llama):
        def forward(self, *args, **kwargs):
            return drop(super().forward(*args, **kwargs))

    class Spec(LlamaSpec):
        name, model_class = "dropping", Dropping

        def auxiliary_loss(self, model):
            return platform.ops.sum(drop(platform.memory.zeros((64,), "float32", "cpu") + 1))

    values = {"train.device": "cpu", "data.max_seq_len": 8, "model": {"hidden_size": 16, "num_hidden_layers": 1}}
    trainer = Trainer(Config().with_values(values), resume=False, model_spec=Spec())
    now, later = trainer.batches.at(1), trainer.batches.at(2, 0)  # the same samples
    assert trainer.gradients(now)[0] == trainer.gradients(now)[0] != trainer.gradients(later)[0]


@pytest.mark.ranks(1, 2, backends=("mindspore",), fresh=True)
@pytest.mark.parametrize("channels", [False, True])
def test_mindspores_own_recompute_repeats_its_masks(platform, channels):
    import mindspore
    from mindspore import nn

    class Stage(nn.Cell):
        def __init__(self, part, how):
            super().__init__()
            self.table = nn.Embedding(256, 8) if part.first else nn.Identity()
            dropout = nn.Dropout1d(0.5) if channels else nn.Dropout(p=0.5)
            self.layers = [nn.SequentialCell(nn.Dense(8, 8), dropout) for _ in part.layers]
            for number, layer in zip(part.layers, self.layers):
                setattr(self, f"layer{number}", layer)
            self.head, self.how = nn.Dense(8, 256) if part.last else nn.Identity(), how
            for layer in self.layers if how in ("method", "reentrant") else ():
                layer.recompute(use_reentrant=how == "reentrant")

        def construct(self, value):
            value = self.table(value)
            for layer in self.layers:
                value = (
                    mindspore.recompute(layer, value, use_reentrant=False) if self.how == "function" else layer(value)
                )
            return self.head(value)

    def gradients(how):
        members = {"name": "own", "axes": ("pp",), "build": lambda self, config, part, seed: Stage(part, how)}
        layout = {"pp": hp.get_world_size(), "pp_schedule": "gpipe"}
        values = {"train": {"device": "cpu", "accelerator": layout}, "data.max_seq_len": 8, **SHORT}
        config = Config().with_values(values | {"model.num_hidden_layers": 2})
        return every_gradient(config, resume=False, model_spec=type("Spec", (ModelSpec,), members)())

    expected = gradients("none")
    for how in "method", "function":
        assert_same_gradients([gradients(how)], expected)
    if hp.get_world_size() == 1:
        assert_same_gradients([gradients("reentrant")], expected)
    else:
        with pytest.raises(Exception, match=r"not in a pipeline.*pass use_reentrant=False"):
            gradients("reentrant")


def transformers_config(folder, family, layout, device="cpu"):
    from tests.families.test_trainer import config_for
    from tests.families.tiny import model_of

    rates = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.2) if family == "gpt2" else {}
    rates |= {} if device == "cpu" else {"attn_pdrop": 0.0}  # the simulator's attention has none
    more = {"model.lora": {"r": 2, "dropout": 0.3}} if family == "llama" else {}
    more["train.gradient_checkpointing.activation_checkpoint"] = "full"
    return config_for(model_of(family, vocab_size=257, **rates), folder, device, layout, **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout", "sizes"),
    [("gpt2", {}, (1, 3)), ("llama", {}, (1, 2)), *[("gpt2", {axis: 2}, (2, 4)) for axis in ("pp", "tp", "cp")]],
    ids=["gpt2", "lora", "pp", "tp", "cp"],
)
@pytest.mark.parametrize("backend", ["torch"])
def test_in_a_transformers_model(on_all_ranks, on_ranks, tmp_path, backend, family, layout, sizes):
    config = on_ranks(backend, 1, transformers_config, tmp_path, family, layout)
    few, many = (on_all_ranks(backend, ranks, every_gradient, config) for ranks in sizes)
    expected = [rows[0] | {"grads": {k: v for row in rows for k, v in row["grads"].items()}} for rows in zip(*few)]
    assert_same_gradients(many, expected)


@pytest.mark.slow
@pytest.mark.ranks(2, backends=("torch",), links=("simulated-cuda",))
def test_on_a_device(tmp_path, device):
    trainer = Trainer(transformers_config(tmp_path, "gpt2", {}, device), resume=False)
    now, later = trainer.batches.at(1), trainer.batches.at(2, 0)  # the same samples
    assert trainer.gradients(now)[0] == trainer.gradients(now)[0] != trainer.gradients(later)[0]


@pytest.mark.ranks(1, backends=("mindspore",))
def test_mindspores_samplers_follow_the_seed(platform):
    from mindspore import ops

    def drawn(sample, seed):
        with platform.device.seeded_draws(seed):
            return [sample().tolist() for _ in range(2)]

    for sample in (
        lambda: ops.randn(8),
        lambda: ops.shuffle(ops.arange(16)),
        lambda: ops.random_categorical(ops.ones((1, 9)), 16),
        lambda: ops.multinomial_with_replacement(ops.ones(9), 0, 0, 16, True),
        lambda: ops.dropout3d(ops.ones((4, 8, 1, 1, 2))),
    ):
        first, second = drawn(sample, 1)
        assert first != second and [first, second] == drawn(sample, 1) != drawn(sample, 2)
