"""What a corpus holds and what it loses, in words."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from hyper_parallel.data.corpus import Corpus
from hyper_parallel.data.samples import Mixed
from hyper_parallel.data.sources import Part
from hyper_parallel.data.streams import APART
from hyper_parallel.errors import listed


def summary(corpus: Corpus) -> list[str]:
    """The files, documents, tokens and labelled share of each source."""
    lines, mix = [], corpus.training
    for number, part in enumerate(corpus.training_parts):
        share = f" for {mix.quotas[number] / len(mix):.1%} of the samples" if isinstance(mix, Mixed) else ""
        lines += [f"Training data{share}: {_contents(part)}", f"  {_samples(part)}"]
        if part.source.settings.eval_ratio:
            lines.append(f"  Held out from its end: {_samples(corpus.held_out_parts[number])}")
        if left := part.source.passed_over:
            lines.append(f"  Not trained on: {_names(left)}")
    for part in corpus.held_out_parts:
        if not part.source.settings.eval_ratio:
            lines += [f"Held-out data: {_contents(part)}", f"  {_samples(part)}"]
    if corpus.version == 1:
        lines.append("The run began under an earlier release, so it goes on with that release's samples and labels.")
    return lines


def concerns(corpus: Corpus) -> list[str]:
    """Whatever is in the files but will not be learned as it stands."""
    parts = (*corpus.training_parts, *corpus.held_out_parts)
    found = [note for part in parts for note in part.source.entry.facts["notes"]]
    for number, (source, _, losses) in enumerate(parts):
        is_rest = number >= len(corpus.training_parts) and source.settings.eval_ratio
        where = f"{'the held-out end of ' if is_rest else ''}{source.key} {source.paths!r}"
        if too_long := losses["cut"] + losses["dropped"]:
            why = ", having no answer within it" if losses["dropped"] and source.settings.too_long == "cut" else ""
            found.append(
                f"Chats longer than data.max_seq_len {source.settings.max_seq_len} in {where}: {too_long:,}. Of those, "
                f"{losses['cut']:,} are cut and {losses['dropped']:,} dropped{why}, which loses {losses['labels']:,} "
                f"labelled tokens. Raise data.max_seq_len: the longest needs {losses['longest']:,}."
            )
        if losses["nothing"]:
            found.append(f"Documents with no token to learn in {where}: {losses['nothing']:,}. They are left out.")
        if is_rest and source.holds_out_last_file:
            found.append(
                f"data.eval_ratio holds out all of '{source.files[-1]}', as the end of the data. To train on it, name "
                "it earlier, or make it a source of its own in a mix."
            )
    mix = corpus.training
    for part, quota, wanted in zip(corpus.training_parts, mix.quotas, mix.wanted) if isinstance(mix, Mixed) else ():
        if abs(quota - wanted) > len(mix) / 10 or quota > 2 * wanted:
            found.append(
                f"{part.source.paths!r} gets {quota / len(mix):.1%} of the samples and not its weight's "
                f"{wanted / len(mix):.1%}, since an epoch has only {len(mix):,}. Add data, or lower data.max_seq_len."
            )
    return list(dict.fromkeys(found))


def _contents(part: Part) -> str:
    source, streams = part.source, part.source.streams.values()
    files = f"{_count(len(source.files), 'file')} ({_names(source.files)})" if source.files else "the built-in text"
    documents, tokens = sum(len(each.documents) for each in streams), sum(len(each.tokens) for each in streams)
    return f"{files}, {_count(documents, 'document')}, {_count(tokens, 'token')}"


def _samples(part: Part) -> str:
    if (samples := part.samples) is None:
        return "no sample"
    total, streams = samples.total(), part.source.streams
    ways = [("whole" if samples.is_packed else "none") if name == APART else "concatenate" for name in streams]
    return (
        f"{_count(len(samples), 'sample')} of {samples.length:,} tokens (packing: {' and '.join(ways)}), "
        f"{total.labelled / total.fed:.1%} labelled, {1 - total.fed / len(samples) / samples.length:.1%} padding"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _names(paths: Sequence[Path]) -> str:
    return listed([str(path) for path in paths], most=4)
