"""A real model against transformers. It downloads 270 MB, so it is not part of `make test`."""

import contextlib
import json
import shutil
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import checked, corpus_of
from tests.checkpoint.support import parameters
from tests.huggingface.support import our_logits, reference_logits, sharded
from tests.trainer.runs import assert_same_curves, command, train, train_with_transformers

NAME = "HuggingFaceTB/SmolLM2-135M"
STEPS, RANKS, LENGTH = 5, 2, 32
PROMPT = "The capital of France is"
ADAMW = {"lr": 5e-5, "weight_decay": 0.01}


def run_apart(pool, backend, size, function, *args):
    """Ranks that stayed would keep gigabytes."""
    with contextlib.closing(pool.fresh(backend, size, "default")) as ranks:
        return ranks.run(function, *args)


@pytest.fixture
def on_new_ranks(pool, tmp_path):
    yield partial(run_apart, pool)
    shutil.rmtree(tmp_path)


@pytest.fixture(scope="module")
def plain_run(pool):
    return run_apart(pool, "torch", 1, run_plainly)[0]


def run_plainly():
    """The batches, and transformers' first logits, losses and last logits."""
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(NAME)(topics["execmodel"][:4000])["input_ids"]
    batches = np.array(ids[: STEPS * RANKS * (LENGTH + 1)]).reshape(STEPS, RANKS, LENGTH + 1)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    optimizer, losses = torch.optim.AdamW(model.parameters(), **ADAMW), []
    first = reference_logits(model, batches[0])
    for batch in map(torch.from_numpy, batches):
        (loss := model(batch, labels=batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return batches, first, losses, reference_logits(model, batches[0])


def whole_logits(ids):
    return our_logits(models.from_pretrained(NAME), ids)


def test_logits(on_new_ranks, backend, plain_run):
    batches, expected, *_ = plain_run
    (found,) = on_new_ranks(backend, 1, whole_logits, batches[0])
    print(f"{backend}: logits differ by {np.abs(found - expected).max():.1e}")
    np.testing.assert_allclose(found, expected, atol=1e-3, rtol=0)


def mean_loss(model, inputs, targets):
    return hp.get_platform().ops.cross_entropy(model(inputs), targets) / LENGTH


def fine_tune(batches, out):
    platform = hp.get_platform()
    model = sharded(models.pretrained_config(NAME))
    models.load_pretrained(model, NAME)
    optimizer, losses = hp.AdamW(parameters(model).values(), **ADAMW), []
    for row in batches[:, hp.get_rank()]:
        inputs, targets = (platform.memory.from_numpy(ids, "cpu") for ids in (row[None, :-1], row[None, 1:]))
        loss, grads = platform.autograd.value_and_grad(partial(mean_loss, model, inputs, targets), optimizer.parameters)
        optimizer.step(grads)
        losses.append(float(loss))
    models.save_pretrained(model, out)
    return losses, our_logits(model, batches[0])


def test_sharded_fine_tuning_and_export(on_new_ranks, backend, plain_run, tmp_path):
    import transformers

    batches, first, expected_losses, expected = plain_run
    losses, logits = zip(*on_new_ranks(backend, RANKS, fine_tune, batches, tmp_path))
    exported = reference_logits(tmp_path, batches[0])
    gaps = [np.abs(a - b).max() for a, b in ((np.mean(losses, 0), expected_losses), (logits[0], expected))]
    print(
        f"{backend}: losses {gaps[0]:.1e}, tuned logits {gaps[1]:.1e}, export {np.abs(exported - logits[0]).max():.1e}"
    )
    np.testing.assert_allclose(np.mean(losses, 0), expected_losses, atol=1e-3, rtol=0)
    assert np.abs(expected - first).max() > 1  # the steps did something
    np.testing.assert_allclose(logits[0], expected, atol=2e-2, rtol=0)
    np.testing.assert_allclose(exported, logits[0], atol=1e-3, rtol=0)
    ours, theirs = (transformers.AutoTokenizer.from_pretrained(source) for source in (tmp_path, NAME))
    assert ours("Grüße, 世界!") == theirs("Grüße, 世界!") and ours.eos_token_id == theirs.eos_token_id


@pytest.mark.parametrize(
    ["backend", "changes"],
    [
        ("torch", {"model.name": "hf"}),
        ("torch", {"train.accelerator.pp": 2}),
    ],
    ids=str,
)
def test_the_trainer_follows_transformers(on_new_ranks, plain_trainer_run, backend, changes, tmp_path):
    config, expected, logits, text = plain_trainer_run
    config = config.with_values({**changes, "train.checkpoint.output_dir": str(tmp_path / "run")})
    rows = on_new_ranks(backend, RANKS, train, config)[0]
    assert_same_curves(rows, expected, 1e-3)
    assert rows[-1]["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-3)
    command("export", tmp_path / "run", tmp_path / "out")
    np.testing.assert_allclose(reference_logits(tmp_path / "out"), logits, atol=2e-2, rtol=0)
    options = f"--prompt={PROMPT}", "--temperature=0", "--max-new-tokens=8"
    assert on_new_ranks(backend, 1, command, "generate", tmp_path / "run", *options) == [text + "\n"]


@pytest.fixture(scope="module")
def plain_trainer_run(pool):
    return run_apart(pool, "torch", 1, run_config_plainly)[0]


def run_config_plainly():
    """On the built-in text, of which two samples' worth is held out."""
    import transformers

    values = {
        "model.weights_path": NAME,
        "data": {"max_seq_len": LENGTH, "eval_ratio": 5e-4},
        "train": {"device": "cpu", "max_steps": STEPS, "global_batch_size": RANKS, "optimizer": ADAMW},
    }
    config = Config().with_values(values)
    rows, model = train_with_transformers(checked(config, 1, uses_output_dir=False))
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    (ids,) = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=8, do_sample=False)
    return config, rows, reference_logits(model), tokenizer.decode(ids)


def test_text_and_chats_get_the_tokens_of_transformers(tmp_path):
    import transformers

    name, text = f"{NAME}-Instruct", "\n".join(topics.values()).strip()
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "Grüße! Is 2 even?"}, {"role": "assistant", "content": "Yes, it is."}]
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": chat}))
    for file, ids, learned in (
        ("a.txt", [*theirs(text).input_ids, theirs.eos_token_id], text[-20:] + "<|im_end|>"),
        ("a.jsonl", theirs.apply_chat_template(chat, return_dict=False), "Yes, it is.<|im_end|>"),
    ):
        data = {"train_path": str(tmp_path / file), "max_seq_len": len(ids) - 1}
        config = checked(Config().with_values({"model.tokenizer_path": name, "data": data}), 1, uses_output_dir=False)
        found, labels = corpus_of(config).training[0]
        assert found.tolist() == ids[:-1]
        assert theirs.decode(labels[labels >= 0])[-30:] == learned
