"""transformers' Trainer on a sharded model, against the same Trainer under DDP."""

import contextlib

import pytest

import hyper_parallel as hp
from tests.integrations import test_accelerate, test_fabric
from tests.integrations.common import *

pytestmark = ON_TORCH
TIMES = ("runtime", "per_second", "preparation_time")


def arguments(kind, folder, layout, **changes):
    forget_accelerate()
    rows = rows_a_rank(layout)
    options = {
        "use_cpu": True,
        "bf16": False,
        "max_steps": 4,
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "gradient_accumulation_steps": 2,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
        "adam_epsilon": 1e-3,
        "max_grad_norm": 0.5,
        "save_steps": 2,
        "logging_steps": 1,
        "report_to": "none",
        "disable_tqdm": True,
    }
    return kind(str(folder), **options | changes)


def assert_same_logs(found, expected, but=()):
    for ours, theirs in zip(found.state.log_history, expected.state.log_history, strict=True):
        for key in [key for key in theirs if not key.endswith((*TIMES, *but))]:
            assert ours[key] == pytest.approx(theirs[key], rel=1e-3, abs=1e-5), (key, ours, theirs)


def examples(count, seed=0):
    """With unequal numbers of labels."""
    rows = [{"input_ids": ids, "labels": ids.clone()} for ids in token_ids(count, seed=seed)]
    for index, row in enumerate(rows):
        row["labels"][: index % 7] = -100
    return rows


def trained(model, folder, layout=None, resume=None, kind=None, keywords=(), **changes):
    import transformers

    kind = kind or (hp.integrations.transformers.ShardedTrainer if layout else transformers.Trainer)
    args = arguments(transformers.TrainingArguments, folder, layout, **changes)
    trainer = kind(model, args, train_dataset=examples(24), eval_dataset=examples(8, 1), **dict(keywords))
    trainer.train(resume and str(resume))
    hp.barrier()
    return trainer


def trains_and_resumes(folder, layout):
    import numpy as np

    options = {"eval_strategy": "steps", "eval_steps": 2, "include_num_input_tokens_seen": "all"}
    expected = trained(tiny(), folder / "ddp", **options)
    found = trained(laid_out(tiny(), layout), folder / "ours", layout, **options)
    assert_moved(expected.model, tiny())
    assert_same(found.model, expected.model)
    assert_same_logs(found, expected)
    assert_same(reopened(folder / "ours/checkpoint-4"), found.model, 0)
    for ours, theirs in zip(*(trainer.predict(examples(7, 1))[:2] for trainer in (found, expected))):
        np.testing.assert_allclose(ours, theirs, atol=2e-4)

    def resumed(source):
        keywords = {"mesh": mesh_of(layout)}
        return trained(tiny(), folder / "again", layout, folder / source / "checkpoint-2", keywords=keywords).model

    assert_same(resumed("ours"), found.model, 0)
    with pytest.raises(ValueError, match="split by pp") if "pp" in layout else contextlib.nullcontext():
        assert_same(resumed("ddp"), found.model)


@pytest.mark.parametrize("layout", [{"dp": 2}, {"tp": 2}, {"cp": 2}, {"pp": 2}], ids=str)
def test_it_trains_evaluates_and_resumes_as_under_ddp(run, layout):
    run(trains_and_resumes, layout)


def resumes_elsewhere(folder, layout):
    resumed = trained(laid_out(tiny(), layout), folder / "again", layout, folder / "ours/checkpoint-2")
    assert_same(resumed.model, reopened(folder / "ddp/checkpoint-4"))


def test_four_ranks_resume_from_two_and_mix_dp_with_tp(run):
    run(trains_and_resumes, {"dp": 2})
    run(resumes_elsewhere, layout := {"tp": 2, "dp": 2}, ranks=4)
    for check in (
        test_accelerate.counts_twins_once,
        test_accelerate.trains_and_resumes,
        test_fabric.trains_and_resumes,
    ):
        run(check, layout, ranks=4)


def without_the_mixin(folder):
    import transformers

    class Own(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    options = {"label_smoothing_factor": 0.1, "gradient_checkpointing": True}
    for kind, keywords in (Own, {}), (transformers.Trainer, {"model_init": lambda: hp.parallelize(tiny())}):
        expected = trained(tiny(), folder / "ddp", kind=kind, **options)
        model = None if keywords else hp.parallelize(tiny())
        found = trained(model, folder / "ours", kind=kind, keywords=keywords, **options)
        assert isinstance(found, kind)
        assert_same(reopened(folder / "ours/checkpoint-4"), expected.model)


def test_a_plain_trainer_and_its_subclasses_work_too(run):
    run(without_the_mixin)


def keeps_the_best(folder, family, save_only_model, axis):
    """By this metric the first is the best."""
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1, "load_best_model_at_end": True}
    options |= {"metric_for_best_model": "step", "greater_is_better": False, "save_only_model": save_only_model}
    steps = iter(range(9))
    keywords = {"compute_metrics": lambda _: {"step": next(steps)}}
    found = trained(
        laid_out(tiny(family, tie_word_embeddings=True), {axis: 2}), folder, {axis: 2}, keywords=keywords, **options
    )
    hp.barrier()
    assert [path.name for path in folder.glob("checkpoint-*")] == ["checkpoint-2"]
    assert (folder / "checkpoint-2/sharded").exists() != save_only_model
    assert_same(found.model, reopened(folder / "checkpoint-2"), 0)


@pytest.mark.parametrize(
    ("family", "save_only_model", "axis"),
    [("llama", False, "dp"), ("llama", True, "dp"), ("mixtral", True, "dp"), ("llama", True, "pp")],
)
def test_the_best_model_is_kept_and_loaded(run, family, save_only_model, axis):
    run(keeps_the_best, family, save_only_model, axis)


def of_another_version(folder):
    import transformers

    from hyper_parallel.integrations import private

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(transformers.Trainer, "_save_optimizer_and_scheduler")
        with pytest.raises(ImportError, match=r"has no _save_optimizer_and_scheduler.*transformers==5\.\d+"):
            private.require("transformers.Trainer")


def test_a_version_without_a_private_name_is_refused(run):
    run(of_another_version)


def predicts_with_a_fused_loss(folder):
    import transformers

    from hyper_parallel.integrations.transformers import ShardedTrainer

    forget_accelerate()
    ids, model = token_ids(3), hp.parallelize(tiny(), fused_loss=True)
    trainer = ShardedTrainer(model, transformers.TrainingArguments(folder, use_cpu=True, report_to=[]))
    assert trainer.predict([{"input_ids": row, "labels": row} for row in ids]).predictions.shape[:2] == ids.shape
    assert model(ids, labels=ids).logits is None


def test_predictions_have_logits_under_a_fused_loss(run):
    run(predicts_with_a_fused_loss)
