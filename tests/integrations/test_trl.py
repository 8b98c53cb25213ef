"""TRL's trainers on a sharded model, against the same trainers under DDP."""

import pytest

import hyper_parallel as hp
from tests.integrations.common import *
from tests.integrations.test_trainer import arguments, assert_same_logs

pytestmark = ON_TORCH
DP, TP, CP = {"dp": 2}, {"tp": 2}, {"cp": 2}


def tokenizer():
    import tokenizers
    import transformers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(VOCABULARY)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w2")


def texts(*columns, count=24):
    import datasets

    def column(seed):
        rows = token_ids(count, seed=seed).tolist()
        return ["".join(f"w{word} " for word in row[: 2 + (i + seed) % 5]) for i, row in enumerate(rows)]

    datasets.disable_progress_bars()
    return datasets.Dataset.from_dict({name: column(seed) for seed, name in enumerate(columns)})


def on_disk(rows, folder):
    import datasets

    if hp.get_rank() == 0:
        rows.save_to_disk(folder)
    hp.barrier()
    return datasets.load_from_disk(folder)


def trained(method, model, folder, layout, resume, keywords, is_ours, **changes):
    import trl

    kind = getattr(hp.integrations.trl, f"Sharded{method}Trainer") if is_ours else getattr(trl, f"{method}Trainer")
    columns = ("prompt", "completion") if method == "SFT" else ("prompt", "chosen", "rejected")
    args = arguments(getattr(trl, f"{method}Config"), folder, layout, pad_to_multiple_of=None, **changes)
    data = {"train_dataset": texts(*columns), "eval_dataset": texts(*columns, count=ROWS)}
    if changes.get("precompute_ref_log_probs"):  # TRL's ranks share them through the data's folder
        data = {name: on_disk(rows, folder / name) for name, rows in data.items()}
    trainer = kind(model, args=args, processing_class=tokenizer(), **data, **dict(keywords))
    trainer.train(resume and str(resume))
    hp.barrier()
    return trainer


def agrees(folder, method, layout, way, changes):
    import peft

    base = saved_on_first(tiny("mixtral" if "experts" in way else "llama", tie_word_embeddings=True), folder / "base")

    def attempt(name, layout, resume=None):
        keywords = (
            {"peft_config": lora(modules_to_save=["lm_head"] if "head" in way else None)}
            if "peft_config" in way
            else {}
        )
        keywords |= {"ref_model": tiny(initializer_range=0.1)} if "reference" in way else {}
        model = base if "name" in way else with_lora(reopened(base)) if "adapters" in way else reopened(base)
        if layout and ("name" in way or "unsplit" in way):
            keywords["mesh"] = mesh_of(layout)
        else:
            model = laid_out(model, layout)
        return trained(method, model, folder / name, layout, resume, keywords, layout and "plain" not in way, **changes)

    expected, found = attempt("ddp", None), attempt("ours", layout)
    assert_same(found.model, expected.model, 2e-3 if changes.get("bf16") else 5e-5)
    assert expected.state.log_history[0]["grad_norm"] > 0.01
    if not changes.get("bf16"):
        found.evaluate(), expected.evaluate()
        # Under tp or cp a batch has other rows beside it, and so other padding, means and ties.
        assert_same_logs(
            found, expected, () if layout not in (TP, CP) else ("total_flos", "num_tokens", "eval_loss", "accuracies")
        )
    if getattr(found, "ref_model", None) is not None:
        assert isinstance(found.ref_model, hp.FSDPModule)
    last = folder / "ours/checkpoint-4"
    if hasattr(found.model, "peft_config"):
        again = peft.PeftModel.from_pretrained(reopened(base), last)
        assert_same(*(peft.get_peft_model_state_dict(m, weights(m)) for m in (again, found.model)), 0)
        assert "k_proj" not in (last / "sharded/manifest.json").read_text()  # the base is not saved
    else:
        assert_same(reopened(last), found.model, 0)
    if not changes.get("sync_ref_model"):  # TRL does not save that
        assert_same(attempt("again", layout, folder / "ours/checkpoint-2").model, found.model, 0)


@pytest.mark.parametrize(
    ("layout", "way", "changes"),
    [
        (DP, "name", {"packing": True, "max_length": 16}),
        (DP, "model", {"bf16": True, "padding_free": True, "max_length": None, "gradient_checkpointing": False}),
        (DP, "peft_config head", {}),
        ({"ep": 2}, "experts", {"router_aux_loss_coef": 0.1}),
        (TP, "plain", {}),
        (TP, "name peft_config", {}),
        (CP, "peft_config", {"packing": True, "max_length": 16, "dataloader_drop_last": True}),
    ],
    ids=str,
)
def test_sft(run, layout, way, changes):
    run(agrees, "SFT", layout, way, changes)


@pytest.mark.parametrize(
    ("layout", "way", "changes"),
    [
        (DP, "plain", {"sync_ref_model": True, "ref_model_sync_steps": 2}),
        (DP, "adapters", {}),
        (TP, "adapters unsplit", {}),
        (TP, "peft_config", {}),
        (TP, "reference", {"precompute_ref_log_probs": True, "use_weighting": True}),
    ],
    ids=str,
)
def test_dpo(run, layout, way, changes):
    run(agrees, "DPO", layout, way, changes)


def learns_from_rewards(folder):
    """Its batches are lists of rows, and it generates between steps."""
    import trl

    def trained_by(kind, name):
        args = arguments(trl.GRPOConfig, folder / name, DP, max_steps=1, num_generations=2, max_completion_length=4)
        trainer = kind(tiny(), reward, args, texts("prompt"), processing_class=tokenizer())
        trainer.train()
        return trainer.model

    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    class Sharded(hp.integrations.transformers.ShardedTrainerMixin, trl.GRPOTrainer):
        pass

    assert_same(found := trained_by(Sharded, "ours"), trained_by(trl.GRPOTrainer, "ddp"), 5e-5)
    assert_moved(found, tiny())


def test_another_trainer_takes_the_mixin(run):
    run(learns_from_rewards)


def adapted_too_late(folder):
    with pytest.raises(ValueError, match="give the trainer the model unsplit"):
        trained("DPO", laid_out(with_lora(tiny()), TP), folder, TP, None, {}, True)


def test_a_reference_adapter_is_refused_on_split_layers(run):
    run(adapted_too_late)


def by_name(folder):
    """The weights that have memory when sharding starts are only those that something has used."""
    import peft
    import torch
    import trl
    from safetensors.torch import load_file, save_file

    from hyper_parallel.integrations import transformers as ours

    def built(kind, method, base, adapter):
        columns = ("prompt", "completion") if method == "SFT" else ("prompt", "chosen", "rejected")
        args = arguments(getattr(trl, f"{method}Config"), folder / "run", DP)
        adapter = adapter and peft.LoraConfig(r=2, target_modules=["q_proj"], **adapter)
        return kind(base, args=args, processing_class=tokenizer(), train_dataset=texts(*columns), peft_config=adapter)

    def noting(model, *args, **options):
        whole.append({name for name, p in model.named_parameters() if not (p.is_meta or "lora" in name)})
        return hp.parallelize(model, *args, **options)

    tied = saved_on_first(tiny(tie_word_embeddings=True).bfloat16(), folder / "tied")
    twice = saved_on_first(tiny(tie_word_embeddings=True), folder / "twice")
    if hp.get_rank() == 0:
        stored = load_file(file := folder / "twice/model.safetensors")
        save_file(stored | {"lm_head.weight": stored["model.embed_tokens.weight"].clone()}, file, {"format": "pt"})
    for method, base, adapter, used in (
        ("DPO", saved_on_first(tiny("mixtral"), folder / "fused"), None, 0),
        ("SFT", twice, None, 0),
        ("SFT", tied, {"lora_alpha": 4}, 0),
        ("SFT", tied, {"use_dora": True, "init_lora_weights": "pissa", "modules_to_save": ["model.norm"]}, 4),
    ):
        whole, expected = [], built(getattr(trl, f"{method}Trainer"), method, base, adapter)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(ours, "parallelized", noting)
            found = built(getattr(hp.integrations.trl, f"Sharded{method}Trainer"), method, base, adapter)
        assert [len(names) for names in whole] == [used] * (1 + (method == "DPO")), whole
        for name in ["model", "ref_model"][: len(whole)]:
            model, plain = getattr(found, name), getattr(expected, name)
            assert_same(model, plain, 0)
            assert len(list(model.parameters())) == len(list(plain.parameters()))
            torch.testing.assert_close(model(token_ids(2)).logits, plain(token_ids(2)).logits)


def test_a_model_given_by_name_is_never_whole(run):
    run(by_name)


def with_stages(folder):
    with pytest.raises(ValueError, match="TRL needs all layers on each rank"):
        trained("SFT", laid_out(tiny(), {"pp": 2}), folder, {"pp": 2}, None, {}, True)
    with pytest.raises(ValueError, match="Merging or unloading adapters needs all layers"):
        laid_out(with_lora(tiny()), {"pp": 2}).merge_and_unload()


def test_what_needs_all_layers_refuses_a_pipeline(run):
    run(with_stages)
