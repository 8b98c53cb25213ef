"""A model, a loss and an optimizer from outside the package. The model is the one that docs/own_model.md shows."""

import dataclasses
import functools

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import nn
from hyper_parallel.cli import main
from hyper_parallel.errors import UsageError
from hyper_parallel.models import Llama, LlamaSpec, ModelSpec, Part, register_model_spec
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Config, Trainer, load_config
from hyper_parallel.trainer.checks import corpus_of
from hyper_parallel.trainer.lr_scheduler import learning_rate
from hyper_parallel.trainer.parallel_dims import batches_of
from tests.harness.pool import ROOT
from tests.test_docs import BLOCK
from tests.trainer.runs import TEXT, assert_same_curves, assert_same_gradients, every_gradient

RATE, MOMENTUM, Z = 0.2, 0.9, 0.01


@functools.cache
def page():
    code = BLOCK.findall((ROOT / "docs" / "own_model.md").read_text())[0][2]
    exec(code.partition("\nconfig = ")[0], names := {"__name__": __name__})
    return names


def mixer_config(folder, changes=None):
    (folder / "corpus.txt").write_text(TEXT, encoding="utf-8")
    values = {
        "model": {"hidden_size": 8, "num_hidden_layers": 3, "vocab_size": 257, "args": {"expansion": 3}},
        "data": {"train_path": str(folder / "corpus.txt"), "max_seq_len": 13},
        "train": {"device": "cpu", "max_steps": 4, "global_batch_size": 12, "micro_batch_size": 2},
        "train.optimizer": {"max_grad_norm": None, "lr_warmup_ratio": 0.5},
        "train.checkpoint.output_dir": str(folder / "run"),
    }
    return Config().with_values(values).with_values(changes or {})


def with_z_loss(logits, labels):
    ops = hp.get_platform().ops
    return ops.cross_entropy(logits, labels) + Z * ops.sum(ops.where(labels >= 0, ops.logsumexp(logits, -1) ** 2, 0))


def momentum(parameters):
    """The framework's own, with the parameters in another order."""
    if hp.get_platform().name == "torch":
        import torch

        return torch.optim.SGD(parameters[::-1], RATE, MOMENTUM)
    import mindspore

    return mindspore.nn.SGD(parameters[::-1], RATE, MOMENTUM)


def tied_spec():
    class Tied(page()["MixerSpec"]):
        def build(self, config, part, seed):
            model = super().build(config, part, seed)
            if part.first and part.last:
                model.head.weight = model.embed.weight
            return model

        deferred_init = True

        def tensor_parallel_plan(self, model, sequence_parallel):
            return {key: style for key, style in super().tensor_parallel_plan(model, False).items() if key != "head"}

    return Tied()


def own(kind):
    return {
        "model_spec": tied_spec() if kind == "tied" else page()["MixerSpec"](),
        "loss": with_z_loss,
        "optimizer": momentum,
    }


def by_hand(config, kind):
    """One process, with no trainer, and the optimizer in numpy."""
    platform, spec = hp.get_platform(), own(kind)["model_spec"]
    model = spec.build(page()["MixerConfig"](257, 8, 3), Part(range(3), True, True), config.train.seed)
    names, parameters = zip(*named_parameters(platform.modules, model))
    alone = config.with_values({"train.micro_batch_size": None, "train.accelerator.tp": 1})
    batches, speeds, rows = batches_of(corpus_of(config).training, alone, 0, 1), [0] * len(names), []
    for step in range(1, 5):
        batch = batches.at(step)
        (whole,) = batch.micro_batches
        loss, grads = platform.autograd.value_and_grad(
            lambda b=whole, n=batch.tokens: with_z_loss(model(b.input_ids), b.labels) / n, parameters
        )
        grads = list(map(platform.memory.to_numpy, grads))
        speeds = [MOMENTUM * speed + grad for speed, grad in zip(speeds, grads)]
        for parameter, speed in zip(parameters, speeds):
            moved = platform.memory.to_numpy(parameter) - learning_rate(config.train.optimizer, step, 4, RATE) * speed
            platform.memory.write(parameter, platform.memory.from_numpy(moved, "cpu"))
        by_name = dict(zip(names, grads))
        norm = np.sqrt(sum(np.square(grad).sum() for grad in grads))
        rows.append({"loss": float(loss), "grad_norm": norm, "grads": by_name})
    return rows


def gradients(config, kind):
    rows = every_gradient(config, **own(kind))
    for row in rows if kind == "tied" else ():
        row["grads"] = {name.replace("head", "embed"): grad for name, grad in row["grads"].items()}
    return rows


def run(config, stop_after=None):
    return Trainer(config, **own("plain")).run(stop_after)


@pytest.mark.parametrize(
    ("size", "kind", "layout"),
    [
        (4, "plain", {"tp": 2, "pp": 2}),
        (1, "plain", {}),
        (3, "plain", {}),
        (2, "tied", {"tp": 2}),
        (4, "tied", {"pp": 2}),
    ],
    ids=str,
)
def test_the_loss_and_every_gradient_are_those_of_one_process(
    on_all_ranks, on_ranks, first_backend, tmp_path, backend, size, kind, layout
):
    config = mixer_config(tmp_path, {"train.accelerator": layout})
    assert_same_gradients(
        on_all_ranks(backend, size, gradients, config, kind), on_ranks(first_backend, 1, by_hand, config, kind)
    )


def test_it_resumes_in_another_layout_and_the_commands_name_what_they_cannot_do(
    on_ranks, first_backend, tmp_path, backend, capsys
):
    config = mixer_config(tmp_path)
    rows = on_ranks(first_backend, 2, run, config.with_values({"train.accelerator.tp": 2}), 2)
    rows += on_ranks(backend, 2, run, config.with_values({"train.accelerator.pp": 2}))
    assert_same_curves(rows, on_ranks(backend, 1, by_hand, config, "plain"))
    for command in (["export", str(tmp_path / "run"), str(tmp_path / "out")], ["generate", str(tmp_path / "run")]):
        assert main(command) == 2 and "your own model, mixer" in capsys.readouterr().err


def native_spec(platform):
    """The framework's own layers, initializers and dropout."""
    if platform.name == "torch":
        from torch import nn as native

        chain, linear = native.Sequential, native.Linear
    else:
        from mindspore import nn as native

        chain, linear = native.SequentialCell, native.Dense

    class Native(ModelSpec):
        name, backends = "native", (platform.name,)

        def build(self, config, part, seed):
            return chain(native.Embedding(config.vocab_size, 8), native.Dropout(p=0.5), linear(8, config.vocab_size))

    return Native()


@pytest.mark.ranks(2)
def test_a_native_model_follows_the_seed_and_drops_nothing_in_evaluation(platform, tmp_path):
    config = Config().with_values({"train.device": "cpu", "data": {"max_seq_len": 512, "eval_ratio": 0.01}})
    first, again = (Trainer(config, resume=False, model_spec=native_spec(platform)) for _ in range(2))
    assert first.evaluate() == first.evaluate() == again.evaluate()
    now, later = first.batches.at(1), first.batches.at(2, 0)  # the same samples
    assert first.gradients(now)[0] == again.gradients(now)[0] != first.gradients(later)[0]
    other = Trainer(config.with_values({"train.seed": 1}), resume=False, model_spec=native_spec(platform))
    assert other.evaluate() != first.evaluate()


class Scaled(Llama):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs) * (0.0 if self.last else 1.0)


@pytest.mark.ranks(2, fresh=True)
def test_a_registered_variant_of_llama_keeps_its_plans(tmp_path):
    register_model_spec(type("Spec", (LlamaSpec,), {"name": "Scaled", "model_class": Scaled})())
    config = load_config("demo", ["--model.name=scaled", "--train.accelerator.tp=2", "--data.max_seq_len=8"])
    assert Trainer(config, resume=False).step()["loss"] == pytest.approx(np.log(256))


@pytest.mark.ranks(2)
def test_mistakes_are_named(platform, tmp_path):
    Spec, ops = page()["MixerSpec"], platform.ops
    config = Config().with_values({"train.device": "cpu", "model.hidden_size": 8, "data.max_seq_len": 8})

    def refused(message, changes=None, members=None, **options):
        options = {"model_spec": type("Spec", (Spec,), members or {})(), **options}
        with pytest.raises((UsageError, TypeError, ValueError), match=message):
            Trainer(config.with_values(changes or {}), resume=False, **options).step()

    def renumbered(self, config, part, seed):
        return Spec.build(self, config, part._replace(layers=range(len(part.layers))), seed)

    def narrow(self, config, part, seed):
        model = Spec.build(self, config, part, seed)
        model.head = nn.Linear(8, 100)
        return model

    refused("not the class MixerSpec", model_spec=Spec)
    refused("needs a `name`", members={"name": None})
    refused("a name of its own", members={"name": "llama"})
    refused("axes must be a tuple", members={"axes": "tp"})
    refused("model.name is moe, but model_spec is mixer", {"model.name": "moe"})
    refused("model.args.expanse .* It takes expansion", {"model.args": {"expanse": 2}})
    refused("Set model.hidden_size", {"model.args": {"hidden_size": 2}})
    refused("model.qk_norm means nothing to a mixer", {"model.qk_norm": True})
    refused("missing .* 'depth'", members={"config_class": dataclasses.make_dataclass("Own", ["hidden_size", "depth"])})
    refused("not by cp", {"train.accelerator.cp": 2})
    refused("must define context_parallel_plan", {"train.accelerator.cp": 2}, {"axes": ("cp",)})
    refused("stages differ in blocks.2", {"train.accelerator.pp": 2}, {"build": renumbered})
    refused(r"logits of shape \(1, 8, 256\), not shape \(1, 8, 100\)", members={"build": narrow})
    refused("does not add up", loss=lambda logits, labels: ops.mean(ops.logsumexp(logits, -1)))
    refused("does not add up", loss=lambda x, labels: ops.cross_entropy(x, labels) + 0.01 * ops.mean(x * x + 5))
    refused("does not add up", loss=lambda x, _: ops.mean(ops.logsumexp(x, -1)) * np.random.uniform(0.999, 1))
    with pytest.warns(UserWarning, match="could not be tried"):
        refused(r"loss failed on logits of shape \(1, 8, 256\)", loss=lambda x, _: ops.sum(x.reshape((7, 11))))
    plain = {"axes": ("cp",), "context_parallel_plan": lambda *_: {"head": hp.PrepareModuleInput()}}
    refused("takes no `position_ids`", {"train.accelerator.cp": 2}, plain)
    refused("no MixtureOfExperts", {"train.accelerator.ep": 2}, {"axes": ("ep",)})
    by_rank = {"auxiliary_loss": lambda *_: platform.memory.zeros((), "float32", "cpu") + hp.get_rank()}
    refused("differs between the tp ranks", {"train.accelerator.tp": 2}, by_rank)
    refused("one optimizer, not a list", optimizer=list)
    refused("scalar tensor", loss=lambda logits, labels: ops.logsumexp(logits, -1))
    refused(
        "a function that makes one",
        optimizer=momentum([p for _, p in named_parameters(platform.modules, nn.Linear(2, 2))]),
    )
    refused("optimizer, hyper_parallel.AdamW", optimizer=len)
    with pytest.raises(UsageError, match="register_model_spec"):
        load_config("demo", ["--model.name=mixer"])


def written_spec(width=257, frozen=False):
    """It draws from the global generator while it is built, ties, and overwrites what its layers' initializers gave."""
    platform = hp.get_platform()

    class Written(page()["MixerSpec"]):
        seeds_itself = False

        def build(self, config, part, seed):
            model = super().build(dataclasses.replace(config, vocab_size=width), part, seed)
            for name, parameter in named_parameters(platform.modules, model):
                values = np.random.normal(0, 0.3, parameter.shape).astype(np.float32)
                if platform.name == "torch":
                    parameter.data.copy_(platform.memory.from_numpy(values, "cpu"))
                else:
                    parameter.set_data(platform.memory.from_numpy(values, "cpu"))
                if frozen and name.startswith(("embed", "blocks.0", "blocks.1")):
                    platform.modules.set_requires_grad(parameter, False)
            return model

    return Written()


def written_rows(config, options):
    trainer = Trainer(config, resume=False, model_spec=written_spec(**options), optimizer=momentum)
    return [trainer.step() for _ in range(3)]


def written_loss(config, options):
    np.random.seed(config.train.seed)
    model = written_spec(**options).build(page()["MixerConfig"](257, 8, 3), Part(range(3), True, True), 0)
    batch = batches_of(corpus_of(config).training, config.with_values({"train.micro_batch_size": 12}), 0, 1).at(1)
    (whole,) = batch.micro_batches
    return float(hp.get_platform().ops.cross_entropy(model(whole.input_ids), whole.labels)) / batch.tokens


@pytest.mark.parametrize(
    ("layout", "options"),
    [({"pp": 2}, {}), ({"pp": 2}, {"frozen": True}), ({"tp": 2}, {"width": 514}), ({"tp": 2}, {"width": 320})],
    ids=str,
)
def test_it_starts_from_what_build_wrote_with_any_head_and_frozen_stages(on_ranks, tmp_path, backend, layout, options):
    config = mixer_config(tmp_path)
    alone = on_ranks(backend, 1, written_rows, config, options)
    assert alone[0]["loss"] == pytest.approx(on_ranks(backend, 1, written_loss, config, options), rel=1e-5)
    rows = on_ranks(backend, 2, written_rows, config.with_values({"train.accelerator": layout}), options)
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in rows] == pytest.approx([row[key] for row in alone], rel=1e-4)


@pytest.mark.ranks(1)
def test_a_loss_gets_float32_logits_under_mixed_precision(platform, tmp_path):
    def loss(logits, labels):
        assert platform.memory.dtype_name(logits) == "float32"
        return platform.ops.cross_entropy(logits, labels)

    config = mixer_config(tmp_path, {"train.mixed_precision": {"enabled": True, "param_dtype": "float16"}})
    own, built_in = (Trainer(config, model_spec=page()["MixerSpec"](), loss=each).step() for each in (loss, None))
    assert own["loss"] == pytest.approx(built_in["loss"], rel=1e-5)
