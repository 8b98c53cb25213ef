"""A step of fine-tuning SmolLM2-135M-Instruct on chats, against torch's FSDP2. It downloads the model."""

import importlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from benchmarks.harness import Contender, Table, compare, mark_baseline, verdict
from hyper_parallel.trainer import Config, Trainer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, CHAT = 512, 128
TARGETS = {"llama": (1.9, 0.65), "hf": (1.75, 0.72)}


def chats() -> Iterator[tuple[list[dict[str, str]], list[int], list[int]]]:
    """Messages, ids and labels. All are equally long, so that any way to pack them fills its rows."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    words = (word for name in sorted(topics) for word in topics[name].split() if word.isalpha())
    text = tokenizer(" ".join(itertools.islice(words, 20_000)), verbose=False).input_ids
    for start in range(0, len(text) - CHAT, CHAT):
        turns = {"user": text[start : start + 34], "assistant": text[start + 34 : start + 96]}
        chat = [{"role": role, "content": tokenizer.decode(ids).strip()} for role, ids in turns.items()]
        ids = tokenizer.apply_chat_template(chat, return_dict=False)
        asked = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True, return_dict=False))
        if len(ids) == CHAT:
            yield chat, ids, [-100] * asked + ids[asked:-1] + [-100]


def config_of(folder: str, name: str = "llama", backend: str = "torch") -> Config:
    path = Path(folder, "chats.jsonl")
    values = {"model.name": name, "model.weights_path": MODEL, "data.train_path": str(path), "data.max_seq_len": TOKENS}
    train = {"backend": backend, "device": "cpu", "global_batch_size": 2, "optimizer": {"lr": 1e-5}}
    return Config().with_values(values | {"train": train, "train.checkpoint.output_dir": f"{folder}/run"})


def ours(config: Config) -> Callable[[], float]:
    import transformers.models.llama.modeling_llama  # noqa: F401  # every baseline holds the same imports

    if config.model.lora.r:
        import peft  # noqa: F401
    mark_baseline()
    trainer = Trainer(config, resume=False)
    return lambda: trainer.step()["loss"]


def own_rows(rank: int) -> Iterator[tuple[Any, Any]]:
    import torch

    _, ids, labels = zip(*chats())
    ids, labels = (torch.tensor(each).flatten() for each in (ids, labels))
    starts = range(rank * TOKENS, len(ids) - TOKENS, 2 * TOKENS)
    return itertools.cycle([(ids[None, at : at + TOKENS], labels[at + 1 : at + TOKENS + 1]) for at in starts])


def fsdp2(lora_rank: int = 0) -> Callable[[], float]:
    import torch
    from torch.distributed import fsdp, get_rank, init_device_mesh
    from transformers import LlamaForCausalLM

    peft = importlib.import_module("peft") if lora_rank else None
    rows = own_rows(get_rank())
    mark_baseline()
    model, mesh = LlamaForCausalLM.from_pretrained(MODEL, dtype=torch.float32).train(), init_device_mesh("cpu", (2,))
    layers = list(model.model.layers)
    if peft:
        model = peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"))
    for module in [*layers, model]:
        fsdp.fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)

    def step() -> float:
        ids, labels = next(rows)
        (loss := torch.nn.functional.cross_entropy(model(ids, use_cache=False).logits[0], labels)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def products() -> Callable[[], None]:
    """The three of each linear layer, into buffers that exist."""
    import torch
    import transformers

    config, labelled = transformers.AutoConfig.from_pretrained(MODEL), int((next(own_rows(0))[1] >= 0).sum())
    width, inner, keys = config.hidden_size, config.intermediate_size, config.num_key_value_heads * config.head_dim
    layer = [(width, width), (keys, width), (inner, width)] * 2 + [(width, inner)]
    shapes = [(TOKENS, *each) for each in layer] * config.num_hidden_layers + [(labelled, config.vocab_size, width)]
    buffers = {(m, n, k): [torch.randn(size) for size in [(m, k), (n, k), (m, n)] * 2] for m, n, k in set(shapes)}

    def step() -> None:
        for x, weight, grad, x_grad, weight_grad, y in map(buffers.get, shapes):
            torch.mm(x, weight.T, out=y)
            torch.mm(grad, weight, out=x_grad)
            torch.mm(grad.T, x, out=weight_grad)

    return step


def write_chats(folder: str) -> None:
    Path(folder, "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat, _, _ in chats()))


def run(seconds: float) -> list[Table]:
    with tempfile.TemporaryDirectory() as folder:
        write_chats(folder)
        contenders = {name: Contender(ours, (config_of(folder, name),)) for name in TARGETS}
        results = compare({"fsdp2": Contender(fsdp2), **contenders, "floor": Contender(products)}, 4 * seconds, steps=1)
    theirs, floor = results["fsdp2"], results["floor"]
    assert abs(results["llama"].loss - results["hf"].loss) < 1e-3, f"the losses differ: {results}"
    rows: list[list[object]] = [["FSDP2", theirs.ms, 1.0, theirs.joint_mib, 1.0]]
    for (name, (speed, memory)), label in zip(TARGETS.items(), ("Our trainer", "With `model.name: hf`")):
        own = results[name]
        ratios = (
            verdict(own.speed_over(theirs), at_least=speed),
            verdict(own.joint_mib / theirs.joint_mib, at_most=memory),
        )
        rows.append([label, own.ms, ratios[0], own.joint_mib, ratios[1]])
    rows.append(["The matrix products alone", floor.ms, floor.speed_over(theirs), "", ""])
    caption = (
        f"SmolLM2-135M-Instruct in float32 on two ranks, each with a packed row of {TOKENS} tokens, of which half have "
        "a label; AdamW and clipping. FSDP2 runs transformers' model with fused AdamW, and we run our trainer with its "
        "defaults. The last row is `torch.mm` for each linear layer's three products, the head's on labelled tokens. "
        f"Times are medians of {len(theirs.turns)} steps. Memory is the growth of both ranks' peak resident sizes "
        "over loading and all steps. Shared memory counts once, and a mapped file on each rank."
    )
    header = ["", "A step, ms", "Speed over FSDP2", "Memory, MiB", "Over FSDP2's"]
    return [Table("Fine-tuning on chats", header, rows, caption)]


def draw(tables: list[Table], folder: Path) -> None:
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fine_tune"})
    figure, both = pyplot.subplots(1, 2, figsize=(7, 2), sharey=True, layout="constrained")
    rows = tables[0].rows[2::-1]
    for axes, column, title in zip(both, (2, 4), ("Speed over FSDP2", "Memory over FSDP2's")):
        ratios = [float(str(row[column]).strip("*").split()[0]) for row in rows]
        bars = axes.barh([str(row[0]).replace("`", "") for row in rows], ratios, color=("#8fb8de", "#1f5fa8", "#777"))
        axes.bar_label(bars, fmt="%.2f", padding=3)
        axes.set(title=title, xticks=[])
        axes.margins(x=0.15)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(folder / "fine_tune.svg", metadata={"Date": None})
