import contextlib
import random
import runpy

import pytest
import yaml

from hyper_parallel.errors import UsageError
from hyper_parallel.trainer import Config, load_config
from hyper_parallel.trainer.config import OptimizerConfig
from hyper_parallel.trainer.idle_keys import idle_keys
from hyper_parallel.trainer.lr_scheduler import learning_rate
from tests.harness.pool import ROOT

TYPED = """\
model:
data: {train_path: 2024, max_seq_len: 010}  # no octal
train:
  max_steps: 1e3
  seed: 1_000
  optimizer: {lr: 1e-3, betas: [.9, 0.95], max_grad_norm: null}
  mixed_precision: {enabled: yes}
  gradient_checkpointing: {activation_checkpoint: Off, swap_inputs: off}
  checkpoint:
    output_dir: 1.10
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8"):
        (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
        return load_config(tmp_path / "run.yaml", overrides)

    return load


def test_scalars_mean_what_was_meant(load):
    config = load(TYPED)
    train = config.train
    assert (config.data.train_path, config.data.max_seq_len, train.max_steps, train.seed) == ("2024", 10, 1000, 1000)
    assert train.optimizer == OptimizerConfig(lr=0.001, betas=(0.9, 0.95), max_grad_norm=None)
    assert train.mixed_precision.enabled and train.checkpoint.output_dir == "1.10"
    assert train.gradient_checkpointing.activation_checkpoint == "off"
    assert load("train: {gradient_checkpointing: {activation_checkpoint: false}}") == load("{}") == Config()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_file_saved_on_windows_reads_the_same(load, encoding):
    assert load(TYPED.replace("\n", "\r\n"), encoding=encoding) == load(TYPED)


def test_a_dumped_config_reads_back(load):
    config = load(TYPED, "--model.rope_scaling={rope_type: linear, factor: 2}", "--data.train_path=a: #ü")
    assert config.data.train_path == "a: #ü"
    assert load(config.model_dump_json()) == load(yaml.safe_dump(config.model_dump(mode="json"))) == config


def test_overrides_merge_in_order(load):
    overrides = "--train.seed=1", "--train.seed", "2", "train.optimizer={eps: 1e-6}", "--train.max-steps=5"
    train = load("train: {<<: {seed: 9, global_batch_size: 4}, optimizer: {lr: 2}}", *overrides).train
    assert (train.seed, train.global_batch_size, train.max_steps) == (2, 4, 5)
    assert (train.optimizer.lr, train.optimizer.eps) == (2, 1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train: {max_step: 3}", "Unknown key 'train.max_step'. Did you mean 'train.max_steps'"),
        ("train: {lr: 3}", "Did you mean 'train.optimizer.lr'"),
        ("modle: {}", "Did you mean 'model'"),
        ("train: {qqq: 1}", "The keys here are backend"),
        ("train.seed: 1", "nest the sections"),
        ("train: 3", "train is a section"),
        ("train: {max_steps: true}", "max_steps should be a valid integer"),
        ("train: {max_steps: 2.5}", "max_steps should be a valid integer"),
        ("train: {optimizer: {lr: nan}}", "lr should be a finite number"),
        ("train: {backend: jax}", "'torch' or 'mindspore', not 'jax'"),
        ("train: {accelerator: {dp_shard: 0}}", "dp_shard: 0 is not a number of ranks"),
        ("train: {gradient_checkpointing: {swap_inputs: true}}", "swap_inputs needs"),
        ("train: {optimizer: {lr_warmup_ratio: 0.5, lr_decay_ratio: 0.6}}", "more than the whole run"),
        ("model: {lora: {alpha: 16}}", "LoRA is off while r is 0"),
        ("model: {hidden_size: 30}", "hidden_size 30 does not divide"),
        ("train:\n  seed: 1\n  seed: 2", "line 3: 'seed' is given twice"),
        ("train:\n\tseed: 1", "line 2 is not valid YAML.*Indent with spaces"),
        ("# nothing\n", "is empty"),
        ("train:\n  seed:", "seed should be a valid integer, not empty"),
        ("train:\n  seed:\xa01\n  max_steps: 2", "no-break spaces"),
        ("- 1", "must hold the sections"),
        ("train: {}\n---\ndata: {}", "2 YAML documents"),
        ("train: &a {seed: *a}", "nests deeper"),
        pytest.param("[" * 3000, "nests deeper", id="deep"),
    ],
)
def test_mistakes_are_named_in_one_line(load, text, message):
    with pytest.raises(UsageError, match=message) as caught:
        load(text)
    assert "\n" not in str(caught.value)


def test_any_damage_gives_a_config_or_a_usage_error(load):
    draw, loaded = random.Random(0), 0
    for _ in range(300):
        letters = list(TYPED)
        for _ in range(draw.randint(1, 3)):
            letters[draw.randrange(len(letters))] = draw.choice(["", *"{}[]:,&*!?|-#'\"\n\t .e9\x07é"])
        with contextlib.suppress(UsageError):
            loaded += isinstance(load("".join(letters)), Config)
    assert 0 < loaded < 300


@pytest.mark.parametrize(
    ("style", "after_warmup"), [("cosine", [1, 0.8, 0.4]), ("linear", [1, 11 / 15, 7 / 15]), ("constant", [1, 1, 1])]
)
def test_schedule(style, after_warmup):
    settings = OptimizerConfig(lr=1, lr_warmup_ratio=0.4, lr_decay_style=style, min_lr_ratio=0.2)
    assert [learning_rate(settings, step, 5) for step in range(1, 6)] == pytest.approx([0.5, 1, *after_warmup])


def test_the_reference_page_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "config_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["render"](), "run scripts/config_reference.py"


def test_the_mappings_that_are_given_stay_as_they_were():
    section = {"optimizer": {"lr": 0.5}}
    Config().with_values({"train": section, "train.optimizer.eps": 0.1, "train.seed": 3})
    assert section == {"optimizer": {"lr": 0.5}}


@pytest.mark.parametrize(
    ("changes", "rates"),
    [
        ({"lr_decay_style": "wsd"}, [1] * 7 + [0.5]),
        ({"lr_decay_style": "wsd", "lr_decay_ratio": 0.4, "min_lr_ratio": 0.2}, [1] * 5 + [0.8, 0.6, 0.4]),
        ({"lr_decay_style": "cosine", "lr_decay_ratio": 0.3}, [1] * 6 + [0.75, 0.25]),
        ({"lr_decay_style": "wsd", "lr_decay_ratio": 0.001}, [1] * 8),
    ],
)
def test_a_schedule_with_a_stable_phase(changes, rates):
    settings = OptimizerConfig(lr=1, lr_warmup_ratio=0.2, **changes)
    assert [learning_rate(settings, step, 10) for step in range(1, 11)] == pytest.approx([0.5, 1, *rates])


def test_no_schedule_wastes_a_step_or_rises_twice():
    draw = random.Random(0)
    for _ in range(300):
        warmup, steps = draw.choice([0, 1, draw.random()]), draw.randint(1, 30)
        share = draw.choice([None, (1 - warmup) * draw.choice([1, draw.random()]) or None])
        style = draw.choice(["wsd", "cosine", "linear"])
        settings = OptimizerConfig(lr=1, lr_warmup_ratio=warmup, lr_decay_ratio=share, lr_decay_style=style)
        rates = [learning_rate(settings, step, steps) for step in range(1, steps + 1)]
        top = rates.index(1)
        assert min(rates) > 0 and rates == sorted(rates[:top]) + sorted(rates[top:], reverse=True)


@pytest.mark.parametrize(
    ("idle", "cure"),
    [
        ("train.mixed_precision.param_dtype=bfloat16", "train.mixed_precision.enabled=true"),
        ("train.mixed_precision.param_dtype=float16", "train.mixed_precision.enabled=true"),
        ("train.mixed_precision.reduce_dtype=bfloat16", "train.mixed_precision.enabled=true"),
        ("train.mixed_precision.initial_loss_scale=8", "train.mixed_precision={enabled: true, param_dtype: float16}"),
        ("train.accelerator.cp_mode=gather", "train.accelerator.cp=2"),
        ("train.accelerator.pp_schedule=gpipe", "train.accelerator.pp=2"),
        ("train.accelerator.pp_stages_per_rank=2", "train.accelerator.pp=2"),
        ("train.accelerator.ep_chunks=2", "train.accelerator.ep=2"),
        ("train.optimizer.max_skipped_steps=2", "train.optimizer.on_non_finite=skip"),
        ("train.logging.wandb_project=mine", "train.logging.wandb=true"),
        ("train.checkpoint.keep_best=true", "train.logging.eval_steps=10"),
    ],
)
def test_a_key_without_effect_is_named(load, idle, cure):
    (sentence,) = idle_keys(load("{}", idle))
    assert sentence.startswith(f"{idle.partition('=')[0]} has no effect: ") and not idle_keys(load("{}", idle, cure))


def test_keys_that_another_switches_off_are_named(load):
    constant = load("train: {optimizer: {lr_decay_style: constant, min_lr_ratio: 0.1, lr_decay_ratio: 0.1}}")
    assert "min_lr_ratio and train.optimizer.lr_decay_ratio have no effect" in idle_keys(constant)[0]
    assert "only in float16" in idle_keys(load("train: {mixed_precision: {enabled: true, initial_loss_scale: 8}}"))[0]
    assert "too_long" in idle_keys(load("data: {packing: concatenate, too_long: drop}"))[0]
    assert "weight_decay" in idle_keys(load("train: {optimizer: {weight_decay: 0}}"), has_own_optimizer=True)[0]


def test_a_config_with_every_key_written_out_is_not_warned_of(load):
    for config in Config(), load_config("demo"), load("train: {mixed_precision: {param_dtype: float32}}"):
        assert not idle_keys(config) and not idle_keys(load(config.model_dump_json()))


@pytest.mark.parametrize(
    "mix", ["[{path: a}]", "[{path: a, weight: 0}]", "[a, {path: b, weight: 1}]", "{path: [], weight: 1}"]
)
def test_a_bad_mix_gets_one_sentence(tmp_path, mix):
    (file := tmp_path / "run.yaml").write_text(f"data: {{train_path: {mix}}}")
    with pytest.raises(
        UsageError, match=r"^data\.train_path: Each source of a mix needs a path and a weight[^\n]*, not [^ ].{0,40}$"
    ):
        load_config(file)
