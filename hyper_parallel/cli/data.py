"""Show what a config would learn from its data, without starting ranks or loading a model.

  hyper-parallel data run.yaml
  hyper-parallel data run.yaml --samples 5 --data.max_seq_len=2048

It prints the first samples of the run with the learned tokens highlighted, and the documents' lengths against
max_seq_len. Any key of the config can be overridden as --dotted.key=value.
"""

from __future__ import annotations

import argparse
import warnings

from hyper_parallel.errors import UsageError

_MOST_SAMPLES = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, or `demo`")
    parser.add_argument("--samples", type=int, default=3, metavar="N", help="how many to show (default: 3)")
    parser.add_argument("--full", action="store_true", help="show every document of a sample, and shorten none")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.data.preview import print_lengths, print_samples
    from hyper_parallel.data.summary import concerns, summary
    from hyper_parallel.trainer import load_config
    from hyper_parallel.trainer.checkpointer import newest_progress
    from hyper_parallel.trainer.checks import corpus_of, with_model_shape

    if not 0 <= args.samples <= _MOST_SAMPLES:
        raise UsageError(f"--samples must be from 0 to {_MOST_SAMPLES}, not {args.samples}.")
    progress = newest_progress(config := load_config(args.config, extra))
    corpus = corpus_of(with_model_shape(config, progress=progress), progress)
    print_samples(corpus, args.samples, config.train.seed, args.full)
    print_lengths(corpus)
    print("", *summary(corpus), sep="\n", flush=True)
    for sentence in concerns(corpus):
        warnings.warn(sentence, stacklevel=1)
    return 0
