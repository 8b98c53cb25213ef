"""A step of TRL's SFTTrainer on SmolLM2-135M, through us and under torch's FSDP2. It downloads the model."""

import os
import queue
import tempfile
import threading
from collections.abc import Callable
from typing import Any

import hyper_parallel as hp
from benchmarks.harness import Contender, Table, compare, mark_baseline, verdict
from hyper_parallel.integrations.private import HEAD_ON_CPU

MODEL = "HuggingFaceTB/SmolLM2-135M"
TOKENS = 512
ENVIRONMENT = {
    "ACCELERATE_USE_CPU": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MALLOC_ARENA_MAX": "1",  # `train` runs in a thread, which should get the heap that the main one has
    "TQDM_DISABLE": "1",
}


def rows(tokenizer: Any) -> Any:
    """Real text, of which the second half of each row is trained on."""
    from pydoc_data.topics import topics

    from datasets import Dataset

    ids = tokenizer(" ".join(topics[name] for name in sorted(topics))[:100_000], verbose=False).input_ids
    cut = [ids[start : start + TOKENS] for start in range(0, len(ids) - TOKENS, TOKENS)]
    return Dataset.from_dict({"input_ids": cut, "labels": [[-100] * (TOKENS // 2) + row[TOKENS // 2 :] for row in cut]})


def build(kind: str, name: str = MODEL) -> Callable[[], Any]:
    import torch
    import transformers
    import trl

    asked, done = queue.Queue[None](), queue.Queue[Any]()

    class Turns(transformers.TrainerCallback):
        """Holds `train` between steps, so that a step is all of its loop: the batch, the update and the log."""

        def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
            self.on_log(logs={"loss": 0.0})

        def on_log(self, *args: Any, logs: Any = None, **kwargs: Any) -> None:
            done.put(logs["loss"])
            asked.get()

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    data, make, _ = rows(tokenizer), trl.SFTTrainer, transformers.LlamaForCausalLM
    args = trl.SFTConfig(
        tempfile.gettempdir(),
        use_cpu=True,
        bf16=False,
        per_device_train_batch_size=1,
        max_steps=10_000,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    mark_baseline()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if kind == "ours":
        make = hp.integrations.trl.ShardedSFTTrainer
    else:
        under_fsdp2(model)
    if kind == "tuned fsdp2":
        vars(trl.trainer.utils).update(HEAD_ON_CPU)
    trainer = make(model, args, train_dataset=data, processing_class=tokenizer, callbacks=[Turns()])
    trainer.remove_callback(transformers.PrinterCallback)

    def train() -> None:
        try:
            trainer.train()
        except BaseException as error:
            done.put(error)

    def result() -> Any:
        if isinstance(value := done.get(), BaseException):
            raise value
        return value

    threading.Thread(target=train, daemon=True).start()
    result()
    return lambda: asked.put(None) or result()


def under_fsdp2(model: Any) -> None:
    """As accelerate would shard it, which does that only on accelerators."""
    from torch.distributed import fsdp, init_device_mesh

    mesh = init_device_mesh("cpu", (int(os.environ["WORLD_SIZE"]),))
    for module in [*model.model.layers, model]:
        fsdp.fully_shard(module, mesh=mesh)
    model._is_accelerate_prepared = True


def run(seconds: float) -> list[Table]:
    kinds = ("fsdp2", "tuned fsdp2", "ours")
    results = compare({kind: Contender(build, (kind,), env=ENVIRONMENT) for kind in kinds}, 4 * seconds, steps=1)
    theirs, tuned, ours = results.values()
    assert max(abs(ours.loss - other.loss) for other in (theirs, tuned)) < 1e-3, f"the losses differ: {results}"
    table = [
        ["A step, ms", theirs.ms, tuned.ms, ours.ms],
        ["Memory growth, MiB", theirs.grown_mib, tuned.grown_mib, ours.grown_mib],
        ["Our speed over it", verdict(ours.speed_over(theirs), at_least=1.3), ours.speed_over(tuned), ""],
        [
            "Our memory against it",
            verdict(ours.grown_mib / theirs.grown_mib, at_most=1),
            ours.grown_mib / tuned.grown_mib,
            "",
        ],
    ]
    caption = (
        f"SmolLM2-135M in float32 on two ranks, each with one row of {TOKENS} tokens, of which half have a label. All "
        "run `SFTTrainer.train` with TRL's own loss, gradient checkpointing, fused AdamW and clipping, and each block "
        "and the root sharded. On CPUs we also have TRL's head work in small tiles and skip tokens without a label. "
        '"Tuned alike" does that under FSDP2 too, so its column shows the gain from sharding alone. The losses are '
        f"equal, and the times are medians of {len(ours.turns)} steps. Memory growth is a rank's peak resident size "
        "above that before the model was loaded, and counts shared pages in full."
    )
    return [Table("A step of TRL's SFTTrainer", ["", "FSDP2", "FSDP2, tuned alike", "Ours"], table, caption)]
