"""Write a run's model as a folder that transformers opens.

  hyper-parallel export runs/example exported --dtype bfloat16

It has the weights, the config and the tokenizer. Of a LoRA run, it has the adapter, which PEFT opens, or with
--merge the whole model.
"""

from __future__ import annotations

import argparse

from hyper_parallel.cli import refuse_extra
from hyper_parallel.errors import as_usage_error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="RUN", help="a run's output_dir, or one checkpoint in it, such as RUN/best")
    parser.add_argument("output", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--dtype", choices=("float32", "bfloat16", "float16"), help="default: as saved")
    parser.add_argument("--tokenizer", help="a tokenizer.json, its folder or a hub name (default: the run's)")
    parser.add_argument("--merge", action="store_true", help="add a LoRA run's adapters to the weights, in float32")
    parser.add_argument("--base", help="where the run's weights_path is now, if it has moved")


def run(args: argparse.Namespace, extra: list[str]) -> int:
    from hyper_parallel.checkpoint import CheckpointError
    from hyper_parallel.trainer.export import export_run, find_checkpoint

    refuse_extra(extra, "export")
    with as_usage_error("", CheckpointError):
        checkpoint = find_checkpoint(args.source)
        export_run(checkpoint, args.output, args.tokenizer, args.dtype, args.merge, args.base)
    print(f"Exported {checkpoint.path} to {args.output}")
    return 0
