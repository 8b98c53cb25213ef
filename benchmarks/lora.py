"""A LoRA step of SmolLM2-135M-Instruct on chats, against PEFT under torch's FSDP2. It downloads the model."""

import tempfile

from benchmarks.fine_tune import TOKENS, config_of, fsdp2, ours, write_chats
from benchmarks.harness import Contender, Table, compare, verdict

RANK, SPEED, MEMORY = 8, 1.5, 0.6
RUNS = {
    "Our trainer": {},
    "With `base_dtype: bfloat16`": {"model.lora.base_dtype": "bfloat16"},
    "With `model.name: hf`": {"model.name": "hf"},
}


def run(seconds: float) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(folder)
        config = config_of(folder).with_values({"model.lora.r": RANK})
        contenders = {name: Contender(ours, (config.with_values(changes),)) for name, changes in RUNS.items()}
        results = compare({"peft": Contender(fsdp2, (RANK,)), **contenders}, 3 * seconds, steps=1)
    theirs, losses = results["peft"], [results[name].loss for name in RUNS]
    assert max(losses) - min(losses) < 1e-3, f"the losses differ: {results}"
    rows: list[list[object]] = [["PEFT under FSDP2", theirs.ms, 1.0, theirs.joint_mib, 1.0]]
    for name in RUNS:
        own = results[name]
        speed, memory = own.speed_over(theirs), own.joint_mib / theirs.joint_mib
        rows.append([name, own.ms, verdict(speed, at_least=SPEED), own.joint_mib, verdict(memory, at_most=MEMORY)])
    caption = (
        f"The same step on rows of {TOKENS} tokens, measured alike, with adapters of rank {RANK} on every linear layer "
        f"but the head. All compute in float32. Times are medians of {len(theirs.turns)} steps."
    )
    return [Table("LoRA on chats", ["", "A step, ms", "Speed over PEFT", "Memory, MiB", "Over PEFT's"], rows, caption)]
