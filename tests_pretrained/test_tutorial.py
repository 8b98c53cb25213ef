"""docs/fine_tuning.md as a reader runs it, and its first losses against transformers on each chat alone."""

import contextlib
import io
import json
import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from hyper_parallel.trainer import load_config
from hyper_parallel.trainer.checks import corpus_of, with_model_shape
from tests.harness.pool import ROOT
from tests.trainer.runs import command

PAGE, EXAMPLE = (ROOT / "docs" / "fine_tuning.md").read_text(), ROOT / "examples" / "fine_tuning"
STEPS = 3


def follow_the_page(folder):
    os.chdir(folder)
    for session in re.findall(r"```console\n(.*?)```", PAGE, re.DOTALL):
        for line, shown in re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", session, re.MULTILINE):
            program, *arguments = shlex.split(line)
            if program == "python":
                with contextlib.redirect_stdout(io.StringIO()) as output:
                    runpy.run_path(*arguments)
            printed = output.getvalue() if program == "python" else command(*arguments)
            assert re.fullmatch(".*".join(map(re.escape, shown.split("...\n"))), printed, re.DOTALL), (line, printed)
    return [json.loads(line) for line in Path("runs/captain/metrics.jsonl").read_text().splitlines()]


def losses_of_transformers(folder, rates):
    """Only which chats each step takes comes from us."""
    import torch
    import transformers

    os.chdir(folder)
    config = with_model_shape(load_config("captain.yaml"))
    samples, name = corpus_of(config).training, config.model.weights_path
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    optimizer, prompts, losses = torch.optim.AdamW(model.parameters()), {}, []
    for line in Path("chats.jsonl").read_text().splitlines():
        messages = json.loads(line)["messages"]
        prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
        prompts[tuple(tokenizer.apply_chat_template(messages, return_dict=False))] = len(prompt)
    for index, rate in zip(samples.chosen(np.arange(len(rates)), config.train.seed), rates):
        chats = [tuple(np.maximum(run, ~run).tolist()) for run in samples.runs(index)]
        assert len(chats) > 1
        total, count = 0, sum(len(chat) - 1 - prompts[chat] for chat in chats)
        for chat in chats:
            ids = torch.tensor([chat[:-1]])  # the line break after the end of the turn is not the model's to write
            labels = ids.masked_fill(torch.arange(ids.shape[1]) < prompts[chat], -100)
            total = total + model(ids, labels=labels, num_items_in_batch=count).loss
        total.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(total.item())
    return losses


def test_the_tutorial(pool, tmp_path):
    assert (EXAMPLE / "captain.yaml").read_text() in PAGE
    folder = shutil.copytree(EXAMPLE, tmp_path / "example", ignore=shutil.ignore_patterns("runs", "captain"))
    with contextlib.closing(pool.fresh("torch", 1, "default")) as ranks:
        (rows,) = ranks.run(follow_the_page, folder)
        (expected,) = ranks.run(losses_of_transformers, folder, [row["lr"] for row in rows[:STEPS]])
    shutil.rmtree(folder)
    print(f"losses differ by {np.abs(np.subtract([row['loss'] for row in rows[:STEPS]], expected)).max():.1e}")
    assert [row["loss"] for row in rows[:STEPS]] == pytest.approx(expected, abs=1e-3)
    assert rows[0]["loss"] == pytest.approx(3.3, abs=0.1) and rows[-1]["loss"] < 0.1
