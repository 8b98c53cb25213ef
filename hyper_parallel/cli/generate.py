"""Sample text from a run, to see what it has learned.

hyper-parallel generate runs/demo --prompt "The class"
hyper-parallel generate HuggingFaceTB/SmolLM2-135M-Instruct --chat --prompt "What is a tensor?"
"""

from __future__ import annotations

import argparse
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence

from hyper_parallel.errors import UsageError, as_usage_error
from hyper_parallel.runtime.environment import is_bare


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source", metavar="RUN", help="an output_dir, a checkpoint such as RUN/best, or a Hugging Face model or adapter"
    )
    add("--prompt", default="", help="the text to continue (default: start a new document)")
    add("--chat", action="store_true", help="send the prompt through the chat template, and print the answer")
    add(
        "--max-new-tokens",
        type=int,
        default=200,
        metavar="N",
        help="or until a text or turn ends (default: 200)",
    )
    add("--temperature", type=float, default=0.8, help="0 takes the likeliest token (default: 0.8)")
    add("--top-k", type=int, default=0, metavar="K", help="choose among the K likeliest tokens (default: all)")
    add("--top-p", type=float, default=1.0, metavar="P", help="or the fewest with this probability (default: 1)")
    add("--seed", type=int, default=0)
    add("--tokenizer", help="a tokenizer.json, its folder or a hub name (default: the run's)")
    add("--base", help="where the base of a LoRA run or an adapter is now, if it has moved")
    add("--backend", choices=("auto", "torch", "mindspore"), default="auto")
    add("--device", choices=("auto", "cpu", "cuda", "npu"), default="auto")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.checkpoint import CheckpointError
    from hyper_parallel.data.chat import ChatTemplate
    from hyper_parallel.data.documents import Chat
    from hyper_parallel.models.generation import Sampling, generate
    from hyper_parallel.trainer.export import TrainedModel

    if extra:
        raise UsageError(f"generate does not take {extra[0]!r}. Put a prompt in quotes, after --prompt.")
    if not 1 <= args.max_new_tokens <= 1 << 30:
        raise UsageError(f"--max-new-tokens must be from 1 to {1 << 30}, not {args.max_new_tokens}.")
    os.environ.setdefault("GLOG_v", "3")  # MindSpore's errors only
    with as_usage_error("", CheckpointError):
        for name in ("RANK", "WORLD_SIZE") if is_bare(os.environ) else ():  # it needs no other rank
            os.environ.pop(name, None)
        trained = TrainedModel(args.source, args.tokenizer, args.base)
        tokenizer, text = trained.tokenizer, os.fsencode(args.prompt).decode(errors="replace")
        sampling = Sampling(args.temperature, args.top_k, args.top_p, args.seed, tokenizer.size)
        stops, endings = {*tokenizer.stops, *trained.turn_ends}, list[str]()
        if args.chat:
            if trained.chat_template is None:
                raise UsageError("This model has no chat template. Leave out --chat.")
            chat = Chat([{"role": "user", "content": text}], None, "--prompt")
            template = ChatTemplate(trained.chat_template, tokenizer)
            text, endings = template.render(chat, prompts=True), template.stop_texts()
            stops.update(template.turn_ends())
        prompt = tokenizer.encode([text])[0].tolist()
        if not args.chat and prompt[: len(tokenizer.start)] != tokenizer.start:
            prompt = tokenizer.start + prompt
        prompt = prompt or tokenizer.end
        if max(prompt) >= trained.vocab_size:
            raise UsageError(f"The prompt has token {max(prompt)}, but the model has only {trained.vocab_size}.")
        model = trained.load(args.backend, args.device)
        tokens = itertools.islice(generate(model, prompt, sampling, trained.context), args.max_new_tokens)
        print("" if args.chat else text, end="", flush=True)
        pieces = _as_text(itertools.takewhile(lambda token: token not in stops, tokens), prompt, tokenizer.decode)
        for piece in _until(endings, pieces):
            print(piece, end="", flush=True)
    print()
    return 0


def _until(endings: list[str], pieces: Iterable[str]) -> Iterator[str]:
    """For a turn that is ended by several tokens. What could be the start of an ending is held back."""
    held = ""
    for piece in pieces:
        held += piece
        if found := [held.index(ending) for ending in endings if ending in held]:
            yield held[: min(found)]
            return
        free = next((at for at in range(len(held)) if any(e.startswith(held[at:]) for e in endings)), len(held))
        yield held[:free]
        held = held[free:]
    yield held


def _as_text(tokens: Iterable[int], prompt: list[int], decode: Callable[[Sequence[int]], str]) -> Iterator[str]:
    """A token's text depends on those before it, and a character may take several."""
    shown, waiting = prompt, []
    for token in tokens:
        waiting.append(token)
        if not (text := decode(shown + waiting)).endswith("\ufffd"):
            yield text[len(decode(shown)) :]
            shown, waiting = waiting, []
    yield decode(shown + waiting)[len(decode(shown)) :]
