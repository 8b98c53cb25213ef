"""From a Hugging Face folder, through the trainer, to `export` and `generate`."""

import contextlib
import io
import json
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.cli import main
from hyper_parallel.trainer import Config, Trainer
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.export import export_run, find_checkpoint
from hyper_parallel.trainer.metrics import read_metrics
from tests.harness.pool import clean_environment
from tests.huggingface.support import SIZES, reference_logits
from tests.trainer.runs import assert_same_curves, command, small_config, train, train_with_transformers
from tests.trainer.vocabularies import CHATML, PROSE, write_tokenizer

on_torch = pytest.mark.parametrize(["backend"], [["torch"]])
LORA = {"name": "hf", "lora": {"r": 2}}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    import torch
    import transformers

    root, ids = tmp_path_factory.mktemp("bases"), {"vocab_size": 323, "bos_token_id": 0, "eos_token_id": 1}
    configs = {
        "qwen2": transformers.Qwen2Config(**SIZES | ids, tie_word_embeddings=True, initializer_range=0.2),
        "mixtral": transformers.MixtralConfig(**SIZES | ids, num_local_experts=4, router_aux_loss_coef=0.0),
        "gpt2": transformers.GPT2Config(**ids, n_embd=16, n_layer=2, n_head=2, n_positions=32, initializer_range=0.2),
    }
    torch.manual_seed(0)
    for name, config in configs.items():
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(root / name)
        write_tokenizer(root / name)
    return root


@pytest.fixture
def tuning(bases, tmp_path):
    chat = [{"role": "user", "content": "What is a name?"}, {"role": "assistant", "content": PROSE[300:340]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [{"messages": chat}, {"text": PROSE[:200]}] * 2)))
    values = {
        "model.weights_path": str(bases / "qwen2"),
        "data": {"train_path": str(tmp_path / "a.jsonl"), "eval_ratio": 0.3, "max_seq_len": 11},
        "train": {"device": "cpu", "max_steps": 4, "global_batch_size": 6, "micro_batch_size": 3},
        "train.optimizer": {"lr": 0.01, "eps": 1e-4},
        "train.checkpoint.output_dir": str(tmp_path / "run"),
    }
    return Config().with_values(values)


def greedy_text(model, tokenizer, ids, count):
    ids = list(ids)
    for _ in range(count):
        ids.append(int(reference_logits(model, np.array([ids]))[0, -1, : len(tokenizer)].argmax()))
    return tokenizer.decode(ids[-count:]).partition("</s>")[0]


def check_against_transformers(on_ranks, backend, config, tmp_path):
    import transformers

    rows = on_ranks(backend, 2, train, config, 2) + on_ranks(backend, 2, train, config)
    expected, model = train_with_transformers(checked(config, 2, uses_output_dir=False))
    assert_same_curves(rows, expected)
    assert rows[-1]["eval_loss"] == pytest.approx(expected[-1]["eval_loss"], rel=1e-4)
    command("export", tmp_path / "run", tmp_path / "out")
    np.testing.assert_allclose(reference_logits(tmp_path / "out"), reference_logits(model), atol=1e-3)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    options = "--prompt", "A name", "--temperature=0", "--max-new-tokens=5"
    for source in (tmp_path / "run", tmp_path / "out"):
        said = on_ranks(backend, 1, command, "generate", source, *options)
        assert said == f"A name{greedy_text(model, tokenizer, tokenizer('A name').input_ids, 5)}\n"
    chat = [{"role": "user", "content": "A name"}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    said = on_ranks(backend, 1, command, "generate", tmp_path / "run", "--chat", *options)
    assert said == greedy_text(model, tokenizer, ids, 5) + "\n"


@pytest.mark.parametrize("axis", ["dp_shard", "tp", "pp"])
def test_our_llama_follows_transformers(on_ranks, tuning, tmp_path, backend, axis):
    check_against_transformers(on_ranks, backend, tuning.with_values({f"train.accelerator.{axis}": 2}), tmp_path)


def test_our_moe_follows_mixtral(on_ranks, tuning, bases, tmp_path, backend):
    changes = {"model.weights_path": str(bases / "mixtral"), "train.accelerator.ep": 2}
    check_against_transformers(on_ranks, backend, tuning.with_values(changes), tmp_path)


@on_torch
def test_a_transformers_model_follows_itself_unsharded(on_ranks, tuning, tmp_path, backend):
    changes = {"model.name": "hf", "train.gradient_checkpointing.activation_checkpoint": "full"}
    check_against_transformers(on_ranks, backend, tuning.with_values(changes), tmp_path)


@on_torch
def test_lora_is_the_same_on_any_ranks_and_peft_opens_it(on_ranks, tuning, bases, tmp_path, backend):
    import peft
    import transformers

    config = tuning.with_values({"model": LORA, "train.gradient_checkpointing.activation_checkpoint": "selective"})
    rows = on_ranks(backend, 2, train, config, 2) + on_ranks(backend, 1, train, config)
    alone = on_ranks(backend, 1, train, config.with_values({"train.checkpoint.output_dir": str(tmp_path / "alone")}))
    assert_same_curves(rows, alone)
    assert rows[0]["loss"] == pytest.approx(
        train_with_transformers(checked(tuning, 1, uses_output_dir=False))[0][0]["loss"], rel=1e-5
    )
    command("export", tmp_path / "run", tmp_path / "out")
    adapter = peft.PeftConfig.from_pretrained(tmp_path / "out")
    base = transformers.AutoModelForCausalLM.from_pretrained(adapter.base_model_name_or_path)
    before, model = reference_logits(base), peft.PeftModel.from_pretrained(base, tmp_path / "out")
    assert np.abs(reference_logits(model) - before).max() > 0.1
    frozen = checked(tuning.with_values({"train.optimizer.lr": 0}), 1, uses_output_dir=False)
    assert train_with_transformers(frozen, model)[0][-1]["eval_loss"] == pytest.approx(rows[-1]["eval_loss"], rel=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(bases / "qwen2")
    for source in (tmp_path / "run", tmp_path / "out"):
        said = on_ranks(backend, 1, command, "generate", source, "--temperature=0", "--max-new-tokens=4")
        assert said == greedy_text(model, tokenizer, [0], 4) + "\n"


def test_a_base_model_learns_to_stop_where_its_turns_end(on_ranks, first_backend, tmp_path):
    import transformers

    write_tokenizer(tmp_path / "t")  # its end of text, </s>, is not in these chats
    (tmp_path / "t.jinja").write_text(CHATML.replace("<s>", "").replace("</s>", "<s>"))
    chat = [{"role": "user", "content": "ping"}, {"role": "assistant", "content": "pong"}]
    (tmp_path / "a.jsonl").write_text((json.dumps({"messages": chat}) + "\n") * 12)
    data = {"train_path": str(tmp_path / "a.jsonl"), "chat_template_path": str(tmp_path / "t.jinja"), "max_seq_len": 32}
    values = {"model.tokenizer_path": str(tmp_path / "t"), "train.max_steps": 25, "train.optimizer.lr": 0.02}
    on_ranks(first_backend, 1, train, small_config(tmp_path, {"data": data, **values}))
    command("export", tmp_path / "run", out := tmp_path / "out")
    for source in (tmp_path / "run", out):
        assert (
            on_ranks(first_backend, 1, command, "generate", source, "--chat", "--prompt=ping", "--top-k=1") == "pong\n"
        )
    assert json.loads((out / "config.json").read_text())["eos_token_id"] == [1, 0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_tensors="pt")
    ids = transformers.AutoModelForCausalLM.from_pretrained(out).generate(**prompt, max_new_tokens=12)
    assert tokenizer.decode(ids[0, prompt.input_ids.shape[1] :]) == "pong<s>"


@pytest.mark.parametrize(("base", "lr"), [("qwen2", 1e-7), ("mixtral", 1e-7), ("qwen2", 0.02)])
def test_export_tells_what_rounding_loses(on_ranks, first_backend, tuning, bases, tmp_path, base, lr):
    start = shutil.copytree(bases / base, tmp_path / "base")
    changes = {"model.weights_path": str(start), "model.tokenizer_path": str(bases / base), "train.optimizer.lr": lr}
    on_ranks(first_backend, 1, train, tuning.with_values(changes), 2)

    def warned(output, dtype):
        with warnings.catch_warnings(record=True) as found:
            warnings.simplefilter("always")
            export_run(find_checkpoint(str(tmp_path / "run")), str(tmp_path / output), None, dtype)
        return " ".join(str(warning.message) for warning in found)

    said = warned("narrow", "bfloat16")
    assert warned("wide", "float32") == ""
    before, wide, narrow = (flat_weights(tmp_path / name) for name in ("base", "wide", "narrow"))
    share = np.minimum(abs(wide - before), abs(wide - narrow)).sum() / abs(wide - before).sum()
    assert f"loses {share:.0%} of the change" in said if lr < 1e-6 else said == "" and share < 0.5
    shutil.rmtree(start)
    assert "is not known" in warned("alone", "float16")


def flat_weights(folder):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    return np.concatenate([weight.detach().numpy().ravel() for weight in model.parameters()])


def evaluate_twice(config):
    trainer = Trainer(config, resume=False)
    result = trainer.evaluate()
    assert result == trainer.evaluate() and trainer.parts[0].training
    return result["eval_loss"]


@on_torch
@pytest.mark.parametrize("model", [{"name": "hf"}, LORA], ids=["whole", "lora"])
def test_gpt2_with_its_dropout_resumes_bit_for_bit(on_ranks, tuning, bases, tmp_path, backend, model):
    config = tuning.with_values({"model": model | {"weights_path": str(bases / "gpt2")}})
    straight = on_ranks(backend, 2, train, config.with_values({"train.checkpoint.output_dir": str(tmp_path / "one")}))
    rows = on_ranks(backend, 2, train, config, 2) + on_ranks(backend, 2, train, config)
    assert [row["loss"] for row in rows] == [row["loss"] for row in straight]
    untrained = checked(config.with_values({"train.optimizer.lr": 0}), 1, uses_output_dir=False)
    expected = train_with_transformers(untrained)[0][-1]["eval_loss"]
    assert on_ranks(backend, 2, evaluate_twice, config) == pytest.approx(expected, rel=1e-5)
    assert on_ranks(backend, 1, command, "generate", tmp_path / "run", "--prompt=A", "--max-new-tokens=50")[0] == "A"


def test_a_run_on_bytes_exports_with_no_framework(on_ranks, first_backend, tmp_path):
    import transformers

    config = small_config(tmp_path, {"train.max_steps": 2, "train.checkpoint.save_steps": 1})
    on_ranks(first_backend, 2, train, config)
    max((tmp_path / "run" / "step-00000002").glob("shard-*")).write_bytes(b"")
    script = (
        "import sys; from hyper_parallel.cli import main; main(['export', 'run', 'out', '--dtype=float16']); "
        "print({'torch', 'mindspore', 'transformers'} & set(sys.modules))"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=clean_environment(), capture_output=True)
    assert done.stdout.split()[-1] == b"set()" and b"Passing over the damaged checkpoint step-00000002" in done.stderr
    head = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").lm_head.weight.detach().numpy()
    np.testing.assert_array_equal(
        head, Checkpoint(tmp_path / "run/step-00000001").tensor("lm_head.weight").astype("f2")
    )
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("né").input_ids == list("né".encode())


def test_generate_prints_what_the_locale_lacks(on_ranks, first_backend, tmp_path):
    on_ranks(first_backend, 1, train, small_config(tmp_path, {"train.max_steps": 1}))
    assert on_ranks(first_backend, 1, generate_in_ascii, tmp_path / "run").startswith(b"n\\xe9")


@pytest.mark.slow
def test_generate_does_not_wait_for_the_ranks_of_leftover_variables(on_ranks, first_backend, tmp_path):
    on_ranks(first_backend, 1, train, small_config(tmp_path, {"train.max_steps": 1}))
    leftover = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
    arguments = [sys.executable, "-m", "hyper_parallel", "generate", tmp_path / "run", "--prompt=A", "--device=cpu"]
    environment = clean_environment(HYPER_PARALLEL_TIMEOUT="5", **leftover)
    assert subprocess.check_output([*arguments, "--max-new-tokens=1"], env=environment).startswith(b"A")


def generate_in_ascii(folder):
    with contextlib.redirect_stdout(io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)) as output:
        assert main(["generate", str(folder), "--prompt=né", "--max-new-tokens=9"]) == 0
    return output.buffer.getvalue()


def test_a_tokenizer_sets_the_vocabulary_and_may_move(on_ranks, first_backend, tmp_path, capfd):
    write_tokenizer(tmp_path / "t")
    config = small_config(tmp_path, {"model.tokenizer_path": str(tmp_path / "t"), "train.max_steps": 1})
    on_ranks(first_backend, 1, train, config)
    shutil.move(tmp_path / "t", tmp_path / "moved")
    arguments = ["export", str(tmp_path / "run"), str(tmp_path / "out")]
    assert main(arguments) == 2 and "name it with --tokenizer" in capfd.readouterr().err
    command(*arguments, "--tokenizer", tmp_path / "moved")
    exported = json.loads((tmp_path / "out" / "config.json").read_text())
    assert (exported["vocab_size"], exported["eos_token_id"]) == (320, 1)
    assert main([*arguments, "--tokenizer", str(tmp_path / "moved")]) == 2 and "not empty" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train demo --model.weights_path=./qwen2", "model.hidden_size is 128, but 32 in"),
        ("train bare.yaml --model.weights_path=./absent/model", "neither a folder nor a hub name"),
        ("train bare.yaml --model.weights_path=./gpt2", "`model.name: hf`"),
        ("train bare.yaml --model.weights_path=./hollow", "has neither model.safetensors"),
        ("train bare.yaml --model.name=hf", "needs model.weights_path"),
        ("train bare.yaml --model.name=hf --model.weights_path=./gpt2", "only 32 positions"),
        ("train bare.yaml --model.name=hf --model.weights_path=./qwen2 --model.hidden_size=8", "means nothing"),
        (
            "train bare.yaml --model.name=hf --model.weights_path=./qwen2 --train.accelerator.pp=2 "
            "--train.accelerator.pp_schedule=interleaved --train.accelerator.pp_stages_per_rank=4",
            "Every stage needs a layer",
        ),
        ("train bare.yaml --model.lora.adapter_path=./qwen2", "holds a whole model"),
        ("train bare.yaml --model.lora.alpha=4", "LoRA is off"),
        ("train bare.yaml --model.tokenizer_path=bare.yaml", "is not a tokenizer.json"),
        ("train bare.yaml --model.tokenizer_path=./qwen2 --model.vocab_size=256", "has 321 ids"),
        ("train bare.yaml --train.logging.eval_steps=5", "nothing to evaluate on"),
        ("export absent out", "is not a folder"),
        ("export qwen2 out", "holds no whole checkpoint"),
        ("generate ./absent/model", "neither a folder nor a hub name"),
        ("generate ./qwen2 --top-p=2", "top-p over 0"),
        ("generate ./qwen2 --max-new-tokens=0", "--max-new-tokens must be"),
        ("generate ./qwen2 two words", "Put a prompt in quotes"),
        ("generate ./gpt2 --backend=mindspore", "torch only"),
    ],
)
def test_bad_input_gets_one_line(bases, tmp_path, monkeypatch, capfd, arguments, message):
    shutil.copytree(bases, tmp_path, dirs_exist_ok=True)
    os.remove(shutil.copytree(bases / "qwen2", tmp_path / "hollow") / "model.safetensors")
    (tmp_path / "bare.yaml").write_text("{}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("hyper_parallel.cli.train.launch", lambda *_: pytest.fail("ranks were started"))
    assert main(arguments.split() + ["--nproc=2"] * arguments.startswith("train")) == 2
    (line,) = capfd.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(("ranks", "axis"), [(3, "dp_shard"), (2, "cp")])
def test_evaluation_counts_each_token_once_and_changes_no_step(on_ranks, plainly, tmp_path, backend, ranks, axis):
    (tmp_path / "held.txt").write_text(held := PROSE[:200].strip())
    changes = {"data.eval_path": str(tmp_path / "held.txt"), "train.max_steps": 3, "model.hidden_dropout": 0.2}
    logging = {"train.logging": {"eval_steps": 2, "log_steps": 3}, "train.micro_batch_size": None}
    config = small_config(tmp_path, changes | logging | {f"train.accelerator.{axis}": ranks})
    on_ranks(backend, ranks, train, config)
    rows, expected = read_metrics(tmp_path / "run"), plainly(config)[1:]
    assert_same_curves(rows, expected)
    assert [row["eval_tokens"] for row in rows] == [len(held.encode())] * 2
    assert [row["eval_loss"] for row in rows] == pytest.approx([row["eval_loss"] for row in expected], rel=1e-4)


def test_tensorboard_gets_each_row(on_ranks, tmp_path, backend):
    from tensorboardX.proto.event_pb2 import Event

    config = small_config(tmp_path, {"train.max_steps": 2, "train.logging.tensorboard": True, "data.eval_ratio": 0.2})
    rows, found = on_ranks(backend, 2, train, config), {}
    (file,) = (tmp_path / "run" / "tensorboard").iterdir()
    records = file.read_bytes()
    while records:  # a length and its checksum, then the event and its checksum
        end = 12 + int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12:end]), records[end + 4 :]
        found |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    assert found == pytest.approx({(row["step"], key): row[key] for row in rows for key in row if key != "step"})
