"""Compares the stubs in this folder with the installed MindSpore: python stubs/check.py"""

import os
import sys
from pathlib import Path

import mindspore
from mypy import stubtest

FOLDER = Path(__file__).parent

if __name__ == "__main__":
    # It lists the characters of its version among its names, and stubtest imports them all.
    mindspore.__all__ = [name for name in mindspore.__all__ if hasattr(mindspore, name)]
    os.environ["MYPYPATH"] = str(FOLDER)
    options = ["mindspore", "--ignore-missing-stub", "--concise", "--allowlist", str(FOLDER / "allowlist.txt")]
    sys.exit(stubtest.test_stubs(stubtest.parse_options(options)))
