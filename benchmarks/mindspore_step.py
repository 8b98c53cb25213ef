"""What sharding costs on MindSpore, which has no sharding of its own on the CPU, and a real step beside torch's."""

from benchmarks.custom_ops import build as build_trainer
from benchmarks.custom_ops import kernels
from benchmarks.harness import GLOO, Contender, Table, compare, verdict
from benchmarks.own_llama import build
from benchmarks.shapes import SHAPES

TARGETS = {"tiny": 1.6, "compute": 1.25}
SMOLLM2 = (
    *("model.vocab_size=49152", "model.hidden_size=576", "model.intermediate_size=1536", "model.num_hidden_layers=30"),
    *("model.num_attention_heads=9", "model.num_key_value_heads=3", "model.tie_word_embeddings=true"),
    *("data.max_seq_len=512", "train.global_batch_size=2", "train.optimizer.lr=1e-5"),
)


def run(seconds: float) -> list[Table]:
    return [sharding(seconds), real_step(seconds)]


def real_step(seconds: float) -> Table:
    contenders = {
        name: Contender(build_trainer, (name, *SMOLLM2), name, env=kernels()) for name in ("torch", "mindspore")
    }
    on_torch, ours = compare(contenders, seconds, steps=1).values()
    assert ours.loss and on_torch.loss and abs(ours.loss - on_torch.loss) < 1e-3 * on_torch.loss
    row = [
        on_torch.ms,
        ours.ms,
        verdict(on_torch.speed_over(ours), at_most=1.5),
        ours.processor_ms / on_torch.processor_ms,
    ]
    caption = (
        "The trainer with the C kernels, on a Llama of SmolLM2-135M's sizes: two ranks, each with one row of 512 "
        "tokens that all have a label. The losses agree."
    )
    return Table(
        "A real step on MindSpore",
        ["torch, ms", "MindSpore, ms", "Time over torch's", "Processor time over torch's"],
        [row],
        caption,
    )


def sharding(seconds: float) -> Table:
    rows = []
    for name, shape in SHAPES.items():
        contenders = {
            "alone": Contender(build, (shape, False), "mindspore", world=1, env=kernels()),
            "shm": Contender(build, (shape,), "mindspore", env=kernels()),
            "gloo": Contender(build, (shape,), "mindspore", env={**kernels(), **GLOO}),
        }
        results = compare(contenders, seconds)
        alone = results.pop("alone")
        shm, gloo = (alone.speed_over(result) for result in results.values())
        rows.append([name, alone.ms, verdict(shm, at_most=TARGETS[name]) if name in TARGETS else shm, gloo])
    caption = (
        "This package's Llama and AdamW, with the C kernels. The time of a step on two sharded ranks, over that of "
        "one unsharded process with one rank's batch."
    )
    return Table("A sharded step on MindSpore", ["Shape", "Unsharded, ms", "shm", "gloo"], rows, caption)
