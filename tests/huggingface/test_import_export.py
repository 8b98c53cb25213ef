"""Our models give the logits of transformers', and transformers gives ours."""

import itertools
import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import CheckpointMismatchError
from hyper_parallel.models.generation import Sampling, generate
from hyper_parallel.models.huggingface.source import byte_tokenizer_files
from tests.checkpoint.support import on_first
from tests.huggingface.support import IDS, edit_json, our_logits, reference, reference_logits, sharded


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=1e-4, err_msg=name)


@pytest.mark.ranks(1, fresh=True)
def test_from_pretrained_needs_no_transformers(pretrained):
    sys.modules.update(transformers=None, safetensors=None, huggingface_hub=None)
    for variant, (folder, expected) in pretrained.items():
        assert_close(our_logits(models.from_pretrained(folder)), expected, variant)
    with pytest.raises(ImportError, match="`hf` extra"):
        models.from_pretrained("someone/model")


def load_and_export(pretrained, out):
    for variant, (folder, expected) in pretrained.items():
        model = sharded(models.pretrained_config(folder))
        assert models.load_pretrained(model, folder) == ([], [])
        assert_close(our_logits(model), expected, variant)
        models.save_pretrained(model, out / variant, max_file_bytes=30_000 if variant == "tied" else 10**9)


def test_into_shards_and_out_again(pool, backend, pretrained, tmp_path):
    pool.shared(backend, 3).run(load_and_export, pretrained, tmp_path)
    for variant, (_, expected) in pretrained.items():
        assert_close(reference_logits(tmp_path / variant), expected, variant)
    assert {path.name for path in (tmp_path / "llama").iterdir()} == {p.name for p in pretrained["llama"][0].iterdir()}
    assert len(list(tmp_path.glob("tied/*.safetensors"))) > 2


def through_stages(folder, expected, out):
    rank, config = hp.get_rank(), models.pretrained_config(folder)
    with hp.init_empty_weights():
        part = models.Llama(config, layers=[rank], first=rank == 0, last=rank == 1)
    models.load_pretrained([part], folder)
    models.save_pretrained([part], out / "whole")
    assert_close(our_logits(models.from_pretrained(out / "whole")), expected)
    with pytest.raises(ValueError, match=r"lacks model\.layers\.1"):
        models.save_pretrained(models.Llama(config, layers=[0]), out / "part")
    assert not (out / "part").exists()


@pytest.mark.parametrize("variant", ["llama", "tied"])
def test_pipeline_stages(pool, backend, pretrained, tmp_path, variant):
    pool.shared(backend, 2).run(through_stages, *pretrained[variant], tmp_path)


@pytest.mark.ranks(1)
def test_the_family_and_all_templates_come_along(pretrained, tmp_path):
    source = shutil.copytree(pretrained["llama"][0], tmp_path / "source")
    edit_json(source / "config.json", model_type="mistral", sliding_window=None, attention_bias=None, mlp_bias=None)
    files = {**byte_tokenizer_files(), "chat_template.jinja": b"a", "additional_chat_templates/tool_use.jinja": b"b"}
    for name, content in files.items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_bytes(content)
    models.save_pretrained(models.from_pretrained(source), out := tmp_path / "out")
    assert json.loads((out / "config.json").read_text())["model_type"] == "mistral"
    assert {name: (out / name).read_bytes() for name in files} == files


@pytest.mark.ranks(1)
def test_bfloat16_and_the_tokenizer_come_along(pretrained, tmp_path, platform):
    source = shutil.copytree(pretrained["llama"][0], tmp_path / "source")
    for name, content in byte_tokenizer_files().items():
        (source / name).write_bytes(content)
    edit_json(source / "config.json", eos_token_id=[5, 6])
    model = models.from_pretrained(source)
    models.save_pretrained(model, out := tmp_path / "out", dtype="bfloat16")
    config = json.loads((out / "config.json").read_text())
    assert (config["eos_token_id"], config["dtype"]) == ([5, 6], "bfloat16")
    assert (out / "tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    narrow = platform.memory.to_numpy(models.from_pretrained(out, dtype="bfloat16").lm_head.weight)
    assert narrow.tobytes() == platform.memory.to_numpy(model.lm_head.weight).astype(narrow.dtype).tobytes()
    with pytest.raises(FileExistsError, match="not empty"):
        models.save_pretrained(model, source)


def change_weights(folder, change):
    weights = load_file(folder / "model.safetensors")
    change(weights)
    save_file(weights, folder / "model.safetensors")


@pytest.mark.ranks(2)
def test_what_does_not_fit_is_named(pretrained, tmp_path):
    (llama, _), (qwen, _), copy = pretrained["llama"], pretrained["qwen2"], tmp_path / "copy"
    shard, index = "model-00002-of-*", copy / "model.safetensors.index.json"
    for source, damage, error, message in [
        (llama, lambda: change_weights(copy, lambda w: w.pop("lm_head.weight")), ValueError, r"Missing.*\n  lm_head"),
        (llama, lambda: change_weights(copy, lambda w: w.update(x=IDS)), ValueError, r"Extra.*\n  x"),
        (llama, lambda: change_weights(copy, lambda w: w.update({"lm_head.weight": IDS})), ValueError, r"\(2, 23\)"),
        (llama, lambda: edit_json(copy / "config.json", rms_norm_eps=0.5), ValueError, "rms_norm_eps is 0.5"),
        (llama, lambda: (copy / "config.json").write_text("{"), ValueError, "not valid JSON"),
        (llama, lambda: (copy / "config.json").unlink(), FileNotFoundError, "no config.json"),
        (llama, lambda: (copy / "model.safetensors").unlink(), FileNotFoundError, r"\.bin\) are never read"),
        (llama, lambda: (copy / "model.safetensors").write_text("version https://"), hp.CheckpointError, "truncated"),
        (qwen, lambda: next(copy.glob(shard)).unlink(), FileNotFoundError, "lacks model-00002"),
        (qwen, lambda: edit_json(index, weight_map={"x": "../x"}), ValueError, "that same folder"),
        (qwen, lambda: shutil.rmtree(copy), FileNotFoundError, "neither a folder nor a hub name"),
    ]:
        on_first(lambda: (shutil.rmtree(copy, ignore_errors=True), shutil.copytree(source, copy), damage()))  # noqa: B023
        with pytest.raises(error, match=message):
            models.load_pretrained(sharded(models.pretrained_config(source)), copy)
    tied = models.pretrained_config(llama).model_copy(update={"tie_word_embeddings": True})
    with pytest.raises(CheckpointMismatchError, match="Set tie_word_embeddings to false"):
        models.load_pretrained(sharded(tied), llama)


def greedy(folder, count, context=None):
    tokens = generate(models.from_pretrained(folder), IDS[0, :4].tolist(), Sampling(temperature=0), context)
    return list(itertools.islice(tokens, count))


@pytest.mark.parametrize("variant", ["qwen2", "mistral"])
def test_greedy_generation_matches(pool, backend, pretrained, variant):
    model, tokens = reference(variant), IDS[0, :4].tolist()
    for _ in range(12):
        tokens.append(int(reference_logits(model, np.array([tokens]))[0, -1].argmax()))
    assert pool.shared(backend, 1).run(greedy, pretrained[variant][0], 12) == [tokens[4:]]
    (short,) = pool.shared(backend, 1).run(greedy, pretrained[variant][0], 6, 8)
    assert short == [*tokens[4:9], reference_logits(model, np.array([tokens[5:9]]))[0, -1].argmax()]


def test_sampling_follows_the_probabilities():
    logits, generator = np.log([0.1, 0.5, 0.05, 0.35]), np.random.default_rng(0)
    for sampling, expected in [
        (Sampling(), [0.1, 0.5, 0.05, 0.35]),
        (Sampling(temperature=0.5), [0.026, 0.649, 0.006, 0.318]),
        (Sampling(top_k=3), [0.105, 0.526, 0, 0.368]),
        (Sampling(top_p=0.6), [0, 0.588, 0, 0.412]),
        (Sampling(vocab_size=2), [0.167, 0.833, 0, 0]),
    ]:
        counts = np.bincount([sampling.choose(logits, generator) for _ in range(2000)], minlength=4)
        np.testing.assert_allclose(counts / 2000, expected, atol=0.03)
