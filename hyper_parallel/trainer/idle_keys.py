"""Finds the keys of a config that are set, but have no effect because of another."""

from __future__ import annotations

import functools

from hyper_parallel.trainer.config import Config, MixedPrecisionConfig, OptimizerConfig, dotted_fields

_OPTIMIZER_KEYS = ("name", "lr", "betas", "eps", "weight_decay", "decay_norms_and_biases", *OptimizerConfig.MUON_KEYS)


def idle_keys(config: Config, *, has_own_optimizer: bool = False) -> list[str]:
    """A sentence for each cause. A key at its default asks for nothing: a config that was written out has them all."""
    train, fields = config.train, dotted_fields()
    sizes, optimizer, precision = train.accelerator, train.optimizer, train.mixed_precision
    rules = [
        (
            not precision.enabled,
            "train.mixed_precision.",
            ("param_dtype", "reduce_dtype", "initial_loss_scale"),
            "the run is in float32 until train.mixed_precision.enabled is true",
        ),
        (
            precision.enabled and not precision.scales_loss,
            "train.mixed_precision.",
            ("initial_loss_scale",),
            "the loss is scaled only in float16",
        ),
        (sizes.cp == 1, "train.accelerator.", ("cp_mode",), "cp is 1"),
        (sizes.pp == 1, "train.accelerator.", ("pp_schedule", "pp_stages_per_rank"), "pp is 1"),
        (sizes.ep == 1, "train.accelerator.", ("ep_chunks",), "ep is 1"),
        (
            sizes.ep > 1 and config.model.name == "hf",
            "train.accelerator.",
            ("ep_chunks",),
            "the model is transformers'",
        ),
        (optimizer.on_non_finite == "stop", "train.optimizer.", ("max_skipped_steps",), "on_non_finite is stop"),
        (
            optimizer.lr_decay_style == "constant",
            "train.optimizer.",
            ("min_lr_ratio", "lr_decay_ratio"),
            "lr_decay_style is constant",
        ),
        (has_own_optimizer, "train.optimizer.", _OPTIMIZER_KEYS, "the optimizer that Trainer was given has its own"),
        (
            optimizer.name != "muon" and not has_own_optimizer,
            "train.optimizer.",
            optimizer.MUON_KEYS,
            f"train.optimizer.name is {optimizer.name}",
        ),
        (not train.logging.wandb, "train.logging.", ("wandb_project",), "train.logging.wandb is false"),
        (
            not 0 < train.logging.eval_steps < train.max_steps,
            "train.checkpoint.",
            ("keep_best",),
            "only the last step is evaluated. Set train.logging.eval_steps below train.max_steps",
        ),
        (config.data.packing == "concatenate", "data.", ("too_long",), "data.packing is concatenate"),
    ]

    def is_asked(key: str) -> bool:
        if key == "train.mixed_precision.param_dtype":
            return _asks_for_16_bits(precision)
        return bool(functools.reduce(getattr, key.split("."), config) != fields[key].default)

    found = [([s + name for name in names if is_asked(s + name)], why) for holds, s, names, why in rules if holds]
    return [f"{' and '.join(keys)} {'have' if keys[1:] else 'has'} no effect: {why}." for keys, why in found if keys]


def _asks_for_16_bits(precision: MixedPrecisionConfig) -> bool:
    """bfloat16 is both the default and what people write, so it counts unless the section is written out whole."""
    is_written = "param_dtype" in (given := precision.model_fields_set) and given != set(type(precision).model_fields)
    return precision.param_dtype == "float16" or (precision.param_dtype == "bfloat16" and is_written)
