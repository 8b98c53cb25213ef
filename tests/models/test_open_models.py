"""Our Qwen3-MoE and DeepSeek-V3 compute what transformers' do, from its files and into them."""

import itertools
import json
import random
import shutil
import warnings

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.checkpoint import Checkpoint, CheckpointMismatchError
from hyper_parallel.checkpoint.tensor_file import TensorFile
from hyper_parallel.errors import UsageError
from hyper_parallel.models.generation import Sampling, generate
from hyper_parallel.models.huggingface.config import from_hf_config, to_hf_config
from hyper_parallel.platform.common.walk import named_parameters
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import checked
from hyper_parallel.trainer.export import TrainedModel
from tests.huggingface.support import edit_json, our_logits, reference_logits
from tests.models.open_models import DEEPSEEK, DEEPSEEK_V3, FP8, IDS, QWEN, QWEN3_30B, VARIANTS, reference
from tests.trainer.runs import TEXT, command, small_config, train

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """For each variant: its folder, which holds it as the hub does and fused, and its logits, loss and gradients."""
    import torch

    found, ids = {}, torch.from_numpy(IDS)
    for variant in VARIANTS:
        model, root = reference(variant), tmp_path_factory.mktemp("saved")
        model.save_pretrained(root / "hub")
        model.config.save_pretrained(root / "fused")
        save_file({key: each.numpy() for key, each in model.state_dict().items()}, root / "fused/model.safetensors")
        (output := model(ids, labels=ids)).loss.backward()
        grads = {name: weight.grad.numpy() for name, weight in model.named_parameters() if weight.numel()}
        found[variant] = root, output.logits.detach().numpy(), output.loss.item(), with_our_experts(grads)
    return found


def with_our_experts(tensors):
    for key in [key for key in tensors if key.endswith("gate_up_proj")]:
        stem = key.removesuffix("gate_up_proj")
        stacks = *np.split(tensors.pop(key).transpose(0, 2, 1), 2, 2), tensors[f"{stem}down_proj"]
        for name, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks):
            tensors[stem + name] = stack.reshape(-1, stack.shape[2])
    return tensors


def assert_close(found, expected, label=""):
    np.testing.assert_allclose(found, expected, 0, 1e-4 * np.abs(expected).max() + 1e-7, err_msg=label)


def assert_same_step(model, loss, grads, label):
    platform = hp.get_platform()
    ids, (names, weights) = platform.memory.from_numpy(IDS, "cpu"), zip(*named_parameters(platform.modules, model))
    value, found = platform.autograd.value_and_grad(lambda: model(ids, labels=ids).loss, weights)
    assert float(value) == pytest.approx(loss, rel=1e-5) and set(names) == set(grads), label
    for name, weight, grad in zip(names, weights, found):
        assert_close(platform.memory.to_numpy(hp.full_grad(weight, grad)), grads[name], f"{label}: {name}")


def compare_and_export(saved, out):
    for variant, (root, logits, loss, grads) in saved.items():
        assert_close(our_logits(models.from_pretrained(root / "fused"), IDS), logits, variant)
        assert_close(our_logits(model := models.from_pretrained(root / "hub"), IDS), logits, variant)
        assert_same_step(model, loss, grads, variant)
        tokens = IDS[0, :9].tolist()
        tokens += itertools.islice(generate(model, tokens, Sampling(temperature=0)), 3)
        assert our_logits(model, np.array([tokens]))[0, 8:-1].argmax(-1).tolist() == tokens[9:], variant
        models.save_pretrained(model, out / variant)
    models.save_pretrained(models.from_pretrained(saved["deepseek"][0] / "hub", dtype="bfloat16"), out / "16 bits")


def test_logits_loss_gradients_and_export(pool, backend, saved, tmp_path):
    pool.shared(backend, 1).run(compare_and_export, saved, tmp_path)
    for variant, (root, logits, *_) in saved.items():
        assert_close(reference_logits(tmp_path / variant, IDS), logits, variant)
        assert json.loads((tmp_path / variant / "config.json").read_text())["model_type"] == VARIANTS[variant][0]
        assert (
            load_file(tmp_path / variant / "model.safetensors").keys()
            == load_file(root / "hub/model.safetensors").keys()
        )
    before, after = (load_file(f / "model.safetensors") for f in (saved["deepseek"][0] / "hub", tmp_path / "16 bits"))
    assert after[BIAS].dtype == np.float32 and (after[BIAS] == before[BIAS]).all()


def load_split(saved):
    mesh = hp.init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "tp"))
    cases = ("qwen, some layers", "hub"), ("deepseek", "fused"), ("deepseek, plain", "hub")
    for variant, kind in cases if hp.get_platform().name == "torch" else cases[1:2]:
        (root, _, loss, grads), counts, read = saved[variant], [], TensorFile.read

        def counting(file, key, box, *args, counts=counts, read=read, **kwargs):
            counts.append(box.size * (".experts." in key))
            return read(file, key, box, *args, **kwargs)

        config = models.pretrained_config(root / kind)
        with hp.init_empty_weights():
            model = (models.Qwen3Moe if "qwen" in variant else models.DeepseekV3)(config)
        hp.parallelize(model, mesh, recompute=True, fused_loss=kind == "hub")
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(TensorFile, "read", counting)
            assert models.load_pretrained(model, root / kind) == ([], [])
        assert 4 * sum(counts) == sum(grad.size for name, grad in grads.items() if ".experts." in name)
        assert_same_step(model, loss, grads, variant)


def test_under_parallelize_each_rank_reads_only_its_experts(pool, backend, saved):
    pool.shared(backend, 4).run(load_split, saved)


@pytest.mark.ranks(1, backends=("torch",))
def test_the_layer_for_multi_token_prediction_is_passed_over_and_no_other(saved, tmp_path):
    root, logits, *_ = saved["deepseek"]
    shutil.copytree(root / "hub", folder := tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    tensors |= {key.replace("layers.2.", "layers.3."): value for key, value in tensors.items() if "layers.2." in key}
    save_file(tensors, path)
    with pytest.raises(CheckpointMismatchError, match=r"Extra in it.*\n  model.layers.3"):
        models.from_pretrained(folder)
    save_file(tensors | {"model.layers.3.eh_proj.weight": np.ones((24, 48), "f")}, path)
    assert_close(our_logits(model := models.from_pretrained(folder), IDS), logits)
    models.save_pretrained(model, tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["num_nextn_predict_layers"] == 0

    for change in {"n_group": 2}, {"rope_interleave": False}, {"routed_scaling_factor": 1.0}:
        with pytest.raises(CheckpointMismatchError, match=next(iter(change))):
            models.load_pretrained(models.DeepseekV3(model.config.model_copy(update=change)), folder)
    with pytest.raises(ValueError, match="sliding_window is None there but 4"):
        models.save_pretrained(models.DeepseekV3(models.DeepseekV3Config(sliding_window=4)), tmp_path / "none")
    edit_json(folder / "config.json", quantization_config=FP8)
    with pytest.raises(ValueError, match=r"quantization_config=.*fp8.* bfloat16"):
        models.from_pretrained(folder)


def test_a_run_finds_its_model_moves_the_bias_and_exports(pool, backend, saved, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-8")
    root = saved["deepseek"][0]
    values = {"model": {"weights_path": str(root / "hub"), "router_bias_update_rate": 0.001}}
    values |= {"data": {"train_path": str(tmp_path / "text.txt"), "max_seq_len": 8}}
    values |= {"train": {"device": "cpu", "max_steps": 2, "global_batch_size": 2, "accelerator": {"pp": 2}}}
    config = Config().with_values(values | {"train.checkpoint.output_dir": str(tmp_path / "run")})
    for stop_after in (1, None):
        pool.shared(backend, 2).run(train, config, stop_after)
    assert Checkpoint(tmp_path / "run/step-00000002").extra["config"]["model"]["name"] == "deepseek_v3"
    with warnings.catch_warnings():
        warnings.simplefilter("error")  # as one that the starting weights cannot be compared
        command("export", tmp_path / "run", tmp_path / "out", "--dtype=bfloat16")
    moved = load_file(tmp_path / "out/model.safetensors")[BIAS] - load_file(root / "hub/model.safetensors")[BIAS]
    assert moved.any() and set(np.abs(moved / 0.001).round(2)) <= {0, 1, 2}
    with pytest.raises(UsageError, match=r"model\.n_group is 2, but 4 in"):
        checked(config.with_values({"model.n_group": 2}), 2)


def train_from_scratch(config, out):
    train(config)
    command("export", config.train.checkpoint.output_dir, out)
    assert command("generate", config.train.checkpoint.output_dir, "--prompt=a", "--max-new-tokens=2", "--device=cpu")
    return our_logits(TrainedModel(config.train.checkpoint.output_dir).load("torch", "cpu"), IDS)


@pytest.mark.parametrize(("name", "shape"), [("qwen3_moe", QWEN), ("deepseek_v3", DEEPSEEK)])
@pytest.mark.parametrize("backend", ["torch"])
def test_a_run_from_scratch_opens_in_transformers(pool, backend, tmp_path, name, shape):
    config = small_config(tmp_path, {"model": {"name": name, **shape}, "train.max_steps": 1})
    (logits,) = pool.shared(backend, 1).run(train_from_scratch, config, tmp_path / "out")
    assert_close(reference_logits(tmp_path / "out", IDS), logits)


@pytest.mark.parametrize(
    ("given", "changes", "message"),
    [
        (DEEPSEEK_V3, {"scoring_func": "softmax"}, "scoring_func"),
        (DEEPSEEK_V3, {"topk_method": "greedy"}, "topk_method"),
        (DEEPSEEK_V3, {"moe_layer_freq": 2}, "moe_layer_freq"),
        (DEEPSEEK_V3, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        (DEEPSEEK_V3, {"index_topk": 2048}, "index_topk"),
        (DEEPSEEK_V3, {"sliding_window": 8}, "sliding_window"),
        (DEEPSEEK_V3, {"head_dim": 192}, "qk_rope_head_dim is 64 but head_dim is 192"),
        (DEEPSEEK_V3, {"num_key_value_heads": 8}, "num_key_value_heads cannot be 8"),
        (DEEPSEEK_V3, {"n_group": 7}, "do not divide into 7 groups"),
        (DEEPSEEK_V3, {"topk_group": 9}, "within 9 of 8 groups"),
        (DEEPSEEK_V3, {"n_group": 128, "topk_group": 3}, "have only 6"),
        (QWEN3_30B, {"shared_expert_intermediate_size": 512}, "shared_expert_intermediate_size"),
        (QWEN3_30B, {"use_qk_norm": False}, "use_qk_norm"),
        (QWEN3_30B, {"num_local_experts": 64}, "num_experts is 128 but num_local_experts is 64"),
        (QWEN3_30B, {"layer_types": ["sliding_attention", "full_attention"]}, "layer_types"),
        (QWEN3_30B, {"hidden_act": "gelu"}, "hidden_act"),
        (QWEN3_30B, {"routed_scaling_factor": 2.0}, "routed_scaling_factor"),
    ],
)
def test_what_is_not_implemented_is_refused(given, changes, message):
    with pytest.raises(ValueError, match=message):
        from_hf_config(given | changes, "it")


def test_each_key_of_transformers_is_read_refused_or_leaves_its_logits(saved):
    """So a key that a later transformers gives a meaning does not pass unseen."""
    import torch
    import transformers

    passed_over = set()
    for variant in ("qwen", "deepseek"):
        root, logits, *_ = saved[variant]
        given, weights = json.loads((root / "hub/config.json").read_text()), load_file(root / "fused/model.safetensors")
        ours = from_hf_config(given, "it")
        for key, value in given.items():
            changed = given | {
                key: not value if type(value) is bool else 2 * value + 1 if type(value) in (int, float) else 3
            }
            try:
                if key in ("transformers_version", "dtype") or from_hf_config(changed, "it") != ours:
                    continue
            except ValueError:
                continue
            model = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**changed), experts_implementation="eager"
            )
            model.load_state_dict({name: torch.from_numpy(each) for name, each in weights.items()})
            assert_close(reference_logits(model.eval(), IDS), logits, key)
            passed_over.add(key)
    assert {"use_cache", "num_nextn_predict_layers"} <= passed_over


def test_nonsense_is_a_value_error():
    generator = random.Random(0)
    for given in [QWEN3_30B, DEEPSEEK_V3] * 300:
        keys = generator.sample(sorted(given), 2)
        changes = {key: generator.choice([None, -1, 0, 1.5, "x", [], [[]], {"a": 1}]) for key in keys}
        try:
            to_hf_config(from_hf_config(given | changes, "it"))
        except ValueError as error:
            assert "it " in str(error), changes


def test_the_keys_stand_in_the_model_section_and_the_later_name_counts():
    config = Config().with_values({"model": {"name": "deepseek_v3", **DEEPSEEK}})
    config = checked(config.with_values({"model.num_experts": 8, "model.args.n_group": 2}), 1, uses_output_dir=False)
    shape = models.DeepseekV3Spec().configure(config.with_values({"model.q_lora_rank": None}).model)
    assert (shape.num_experts, shape.n_group, shape.head_size, shape.q_lora_rank) == (8, 2, 8, None)
    for model, message in [
        ({"kv_lora_rank": 8}, "model.kv_lora_rank means nothing to a llama model.*name: deepseek_v3"),
        ({"name": "qwen3_moe", "n_group": 2}, "model.n_group means nothing to a qwen3_moe"),
        ({"name": "qwen3_moe", "moe_intermediate_size": 0}, "moe_intermediate_size: Input should be greater"),
        ({"name": "qwen3_moe", "moe_intermediate_size": 1}, "moe_intermediate_size 1 is too small"),
    ]:
        with pytest.raises(UsageError, match=message):
            checked(Config().with_values({"model": model, "train.accelerator.tp": 2}), 2, uses_output_dir=False)
