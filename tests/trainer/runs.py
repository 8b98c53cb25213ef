"""Small training runs for tests."""

import contextlib
import io

import numpy as np
import pytest

from hyper_parallel import DeviceMesh, balance_experts, full_grad, get_rank, router_loss
from hyper_parallel.cli import main
from hyper_parallel.data.shuffle import sample_at
from hyper_parallel.errors import UsageError
from hyper_parallel.expert_parallel.balancing import routers_of
from hyper_parallel.optim import AdamW
from hyper_parallel.platform import get_platform
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.checks import corpus_of
from hyper_parallel.trainer.lr_scheduler import learning_rate
from hyper_parallel.trainer.parallel_dims import batches_of
from hyper_parallel.trainer.parallelize import new_model

# 9 samples, the last of them short: a batch spans epochs, and its micro-batches have unequal token counts.
TEXT = "Sharded or whole, on either framework, one seed gives one run. Ranks may differ; the loss may not. Ünïcode too."
SMALL = {
    "model.hidden_size": 16,
    "model.intermediate_size": 22,
    "model.num_hidden_layers": 2,
    "model.num_key_value_heads": 2,
    "model.initializer_range": 0.1,
    "data.max_seq_len": 14,
    "train.device": "cpu",
    "train.max_steps": 10,
    "train.global_batch_size": 12,
    "train.micro_batch_size": 2,
    "train.optimizer.lr": 0.01,
    "train.optimizer.lr_warmup_ratio": 0.2,
}


TEMPLATE = (
    "{% for m in messages %}<{{ m.content }}{{ '>' if m.role == 'user' else '.' }}{% endfor %}"
    "{{ '<' if add_generation_prompt }}"
)


def chat(question, answer):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}


def small_config(folder, changes=None):
    """Call it outside the ranks: it writes the corpus."""
    (folder / "corpus.txt").write_text(TEXT, encoding="utf-8")
    paths = {"data.train_path": str(folder / "corpus.txt"), "train.checkpoint.output_dir": str(folder / "run")}
    return Config().with_values({**SMALL, **paths, **(changes or {})})


def train(config, stop_after=None):
    return Trainer(config).run(stop_after)


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(list(map(str, arguments))) == 0
    return output.getvalue()


def refusal(config):
    with pytest.raises(UsageError) as caught:
        train(config)
    return str(caught.value)


def every_gradient(config, **own):
    """Each row also has the whole gradients of this rank's stages, by name."""
    trainer, rows = Trainer(config, **own), []
    names = {id(parameter): name for name, parameter in trainer.named_parameters}
    gradients = trainer.gradients

    def noting(*arguments):
        loss, grads = gradients(*arguments)
        wholes = {names[id(p)]: full_grad(p, grad) for p, grad in zip(trainer.parameters, grads)}
        rows.append({"grads": {name: get_platform().memory.to_numpy(whole).copy() for name, whole in wholes.items()}})
        return loss, grads

    trainer.gradients = noting
    for index in range(config.train.max_steps):
        row = trainer.step()
        rows[index] |= row
    return rows


def train_plainly(config):
    """The same run with no sharding, accumulation or trainer. Each row also has the step's gradients by name."""
    platform, settings = get_platform(), config.train.optimizer
    model = new_model(config)
    has_experts = bool(routers_of(model))
    names, parameters = zip(*(p for p in named_parameters(platform.modules, model) if p[1].requires_grad))
    optimizer = AdamW(parameters, betas=settings.betas, eps=settings.eps, weight_decay=settings.weight_decay)
    batches = batches_of(
        corpus_of(config).training,
        config.with_values({"train.micro_batch_size": None, "train.accelerator": {"tp": 1, "cp": 1}}),
        0,
        1,
        has_experts=has_experts,
    )
    rows = []
    for step in range(1, config.train.max_steps + 1):
        (batch,) = batches.at(step).micro_batches

        def mean_loss(batch=batch):
            count = int((platform.memory.to_numpy(batch.labels) >= 0).sum())
            loss = platform.ops.cross_entropy(model(batch.input_ids, **batch.extras), batch.labels) / count
            return loss + router_loss(model) if has_experts else loss

        loss, grads = platform.autograd.value_and_grad(mean_loss, parameters)
        grads = [platform.memory.to_numpy(grad) for grad in grads]
        norm = float(np.sqrt(sum(np.square(grad, dtype=np.float64).sum() for grad in grads)))
        factor = min(1.0, (settings.max_grad_norm or np.inf) / (norm + 1e-6))
        optimizer.param_groups[0]["lr"] = learning_rate(settings, step, config.train.max_steps)
        optimizer.step([platform.memory.from_numpy(grad * factor, "cpu") for grad in grads])
        rows.append({"loss": float(loss), "grad_norm": norm, "grads": dict(zip(names, grads))})
        if has_experts:
            loads = balance_experts(model, DeviceMesh("cpu", [get_rank()]))
            rows[-1]["expert_load"] = [load.tolist() for load in loads.values()]
        if held_out := corpus_of(config).held_out:
            ids, labels = stacked(held_out, range(len(held_out)))
            logits = model(platform.memory.from_numpy(ids, "cpu"))
            total = platform.ops.cross_entropy(logits, platform.memory.from_numpy(labels, "cpu"))
            rows[-1]["eval_loss"] = float(total) / (labels >= 0).sum()
    return rows


def stacked(samples, indices):
    return map(np.stack, zip(*(samples[index] for index in indices)))


def train_with_transformers(config, model=None):
    """The same run in plain torch. Returns the rows and the model."""
    import torch
    import transformers

    def mean_loss(samples, indices):
        ids, labels = map(torch.from_numpy, stacked(samples, indices))
        return torch.nn.functional.cross_entropy(model(ids).logits.transpose(1, 2), labels)

    model = model or transformers.AutoModelForCausalLM.from_pretrained(config.model.weights_path, dtype="float32")
    corpus, settings, size = corpus_of(config), config.train.optimizer, config.train.global_batch_size
    options, rows = settings.model_dump(include={"betas", "eps", "weight_decay"}), []
    optimizer = torch.optim.AdamW(model.requires_grad_().parameters(), **options)
    for step in range(config.train.max_steps):
        chosen = [sample_at(step * size + i, len(corpus.training), config.train.seed) for i in range(size)]
        (loss := mean_loss(corpus.training, chosen)).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), settings.max_grad_norm)
        optimizer.param_groups[0]["lr"] = learning_rate(settings, step + 1, config.train.max_steps)
        optimizer.step()
        optimizer.zero_grad()
        rows.append({"loss": loss.item(), "grad_norm": norm.item()})
    with torch.no_grad():
        rows[-1]["eval_loss"] = mean_loss(corpus.held_out, range(len(corpus.held_out))).item()
    return rows, model


def assert_same_curves(rows, expected, tolerance=1e-4):
    for key in ("loss", "grad_norm"):
        np.testing.assert_allclose([row[key] for row in rows], [row[key] for row in expected], tolerance, err_msg=key)


def assert_same_gradients(rows_by_rank, expected):
    for rows in rows_by_rank:
        assert_same_curves(rows, expected)
        for row, reference in zip(rows, expected):
            for name, grad in row["grads"].items():
                wanted = reference["grads"][name]
                np.testing.assert_allclose(grad, wanted, 1e-4, 1e-4 * np.abs(wanted).max() + 1e-7, err_msg=name)
    assert {name for rows in rows_by_rank for name in rows[0]["grads"]} == set(expected[0]["grads"])
