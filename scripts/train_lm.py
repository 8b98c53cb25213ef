"""`hyper-parallel train`, as a script for launchers that want one.

torchrun --standalone --nproc_per_node=2 scripts/train_lm.py CONFIG [--dotted.key=value ...]
"""

import sys

from hyper_parallel.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
