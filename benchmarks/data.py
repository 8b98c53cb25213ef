"""Memory and speed of preparing a corpus and drawing samples from it, as the corpus grows."""

import csv
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import Table, grown_mib, mark_baseline, ranks, status_mib
from hyper_parallel.trainer import Config
from hyper_parallel.trainer.checks import corpus_of
from hyper_parallel.trainer.parallel_dims import batches_of
from tests.trainer.runs import chat
from tests.trainer.vocabularies import CHATML, PROSE, write_tokenizer

DRAWS, BATCH, LENGTH = 20_000, 16_384, 8192
FORMATS = "txt", "jsonl", "jsonl.zst", "json", "csv", "tsv", "parquet", "arrow"


def write_corpus(path, megabytes):
    """That much text, laid out in the hardest way: JSON on one line, Parquet in one row group, Arrow in one batch."""
    texts = [PROSE[start : start + 4000] for start in range(0, len(PROSE), 4000)]
    times = round(megabytes * 1e6 / len(PROSE.encode()))
    if path.suffixes[0] == ".chats":
        sizes = np.random.default_rng(0).lognormal(6, 0.8, (1000, 2)).astype(int).tolist()
        rows = "".join(json.dumps(chat(PROSE[:asked], PROSE[-1 - said :])) + "\n" for asked, said in sizes).encode()
        with path.open("wb") as file:
            file.writelines([rows] * round(megabytes * 1e6 / len(rows)))
    elif path.suffix in (".parquet", ".arrow"):
        table = pa.table({"text": pa.array(texts * times, pa.large_string())})
        if path.suffix == ".parquet":
            pq.write_table(table, path, row_group_size=len(table), use_dictionary=False, compression="none")
        else:
            with pa.ipc.new_stream(path, table.schema) as writer:
                writer.write_table(table)
    elif path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding="utf-8", newline="") as file:
            writer = csv.writer(file, delimiter="," if path.suffix == ".csv" else "\t")
            writer.writerows([text] for text in ["text", *texts * times])
    else:
        rows = [json.dumps({"text": text}).encode() for text in texts]
        parts = [PROSE.encode() if path.suffix == ".txt" else b"\n".join([*rows, b""])] * times
        if path.suffix == ".json":
            parts = [b"[", *[b",".join([*rows, b""])] * (times - 1), b",".join(rows), b"]"]
        with pa.output_stream(path) as file:  # it compresses by the suffix
            for part in parts:
                file.write(part)


def measure(config):
    mark_baseline()
    own, times = status_mib("RssAnon"), [time.perf_counter()]
    for _ in range(2):
        samples = corpus_of(config).training
        times.append(time.perf_counter())
    peak = grown_mib()
    for index in samples.chosen(np.arange(DRAWS), 0).tolist():
        samples[index]
    draw = (time.perf_counter() - times[2]) / DRAWS
    grown, total = status_mib("RssAnon") - own, samples.total()
    batches, steps = batches_of(samples, config, 0, BATCH), []
    for step in range(1, 12):
        started = time.perf_counter()
        batches.at(step)
        steps.append(time.perf_counter() - started)
    loads, padding = (times[1] - times[0], 1e3 * (times[2] - times[1])), 1 - total.fed / len(samples) / LENGTH
    return *loads, 1e6 * draw, 1e3 * np.median(steps), peak, grown, 100 * padding


def run(seconds):
    rows, scale = [], seconds / 20
    for suffix, tokenizer, sizes in (
        *((suffix, "bytes", (10, 1000)) for suffix in FORMATS),
        ("chats.jsonl", "bytes", (10, 200)),
        ("txt", "BPE", (5, 40)),
    ):
        for megabytes in sizes[0], max(sizes[0], round(sizes[1] * scale)):
            with tempfile.TemporaryDirectory() as name, ranks(world=1) as job:
                write_corpus(path := Path(name, f"corpus.{suffix}"), megabytes)
                write_tokenizer(Path(name))
                model = {"vocab_size": 320, "tokenizer_path": name if tokenizer == "BPE" else None}
                (template := Path(name, "t.jinja")).write_text(CHATML)
                data = {"train_path": str(path), "cache_dir": name, "chat_template_path": str(template)}
                train = {"device": "cpu", "global_batch_size": BATCH}
                config = Config().with_values(
                    {"model": model, "data": data, "data.max_seq_len": LENGTH, "train": train}
                )
                rows.append([f"{megabytes} MB of {suffix}, {tokenizer}", *job.run(measure, config)[0]])
    header = ["corpus", "first load, s", "from the cache, ms", "a sample, µs", "a batch, ms"]
    header += ["peak, MiB", "after sampling, MiB", "padding, %"]
    caption = (
        f"One process, and samples of {LENGTH:,} tokens. A batch is one rank's work in a step of {BATCH:,} samples, of "
        "which it has one. The peak is its growth while loading. The next column is its growth after "
        f"{DRAWS:,} shuffled samples, without the cache file's pages, which ranks share and the system can drop. The "
        "chats have two messages of log-normal lengths, around 400 characters each."
    )
    return [Table("Preparing data", header, rows, caption)]
