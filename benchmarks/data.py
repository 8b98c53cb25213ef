"""Memory and speed of preparing a corpus and drawing samples from it, as the corpus grows."""

import json
import tempfile
import time
from pathlib import Path

from benchmarks.harness import Table, grown_mib, mark_baseline, ranks, status_mib
from hyper_parallel.data.loader import sample_at
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import corpus_of
from tests.trainer.vocabularies import PROSE, write_tokenizer

DRAWS = 20_000


def write_corpus(path, megabytes):
    rows = "".join(json.dumps({"text": PROSE[start : start + 4000]}) + "\n" for start in range(0, len(PROSE), 4000))
    content = (rows if path.suffix == ".jsonl" else PROSE).encode()
    with path.open("wb") as file:
        file.writelines([content] * round(megabytes * 1e6 / len(content)))


def measure(config):
    mark_baseline()
    own, times = status_mib("RssAnon"), [time.perf_counter()]
    for _ in range(2):
        samples = corpus_of(config).training
        times.append(time.perf_counter())
    peak = grown_mib()
    for position in range(DRAWS):
        samples[sample_at(position, len(samples), 0)]
    draw = (time.perf_counter() - times[2]) / DRAWS
    return times[1] - times[0], 1e3 * (times[2] - times[1]), 1e6 * draw, peak, status_mib("RssAnon") - own


def run(seconds):
    rows, scale = [], seconds / 20
    for suffix, tokenizer, sizes in (
        ("txt", "bytes", (10, 1000)),
        ("jsonl", "bytes", (10, 1000)),
        ("txt", "BPE", (5, 40)),
    ):
        for megabytes in sizes[0], max(sizes[0], round(sizes[1] * scale)):
            with tempfile.TemporaryDirectory() as name, ranks(world=1) as job:
                write_corpus(path := Path(name, f"corpus.{suffix}"), megabytes)
                write_tokenizer(Path(name))
                model = {"vocab_size": 320, "tokenizer_path": name if tokenizer == "BPE" else None}
                config = Config().with_values({"model": model, "data": {"train_path": str(path), "cache_dir": name}})
                rows.append([f"{megabytes} MB of {suffix}, {tokenizer}", *job.run(measure, config)[0]])
    header = ["corpus", "first load, s", "from the cache, ms", "a sample, µs", "peak, MiB", "after sampling, MiB"]
    caption = (
        f"One process. The peak is its growth while loading. The last column is its growth after {DRAWS:,} shuffled "
        "samples, without the cache file's pages, which ranks share and the system can drop."
    )
    return [Table("Preparing data", header, rows, caption)]
