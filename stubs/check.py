"""Compares the stubs in this folder with the installed MindSpore: python stubs/check.py

The backend can call only what they declare, so it also refuses to declare what MindSpore has deprecated.
"""

import ast
import functools
import os
import re
import sys
from pathlib import Path

import mindspore
from mypy import stubtest

FOLDER = Path(__file__).parent
DEPRECATED = re.compile(r"This (interface|API) (is|will be) deprecated")
# MindSpore 2.10 has nothing to put in their place, or nothing that runs on the CPU.
IRREPLACEABLE = {"Tensor.has_init", "Tensor.init_data", "no_init_parameters", "tensor_scatter_add"}


def deprecated():
    for file in (FOLDER / "mindspore").rglob("*.pyi"):
        module = [part for part in file.relative_to(FOLDER).with_suffix("").parts[1:] if part != "__init__"]
        for node in ast.parse(file.read_text()).body:
            members = [[node.name, one.name] for one in getattr(node, "body", ()) if hasattr(one, "name")]
            for path in [[node.name], *members] if hasattr(node, "name") else ():
                real = functools.reduce(lambda owner, name: getattr(owner, name, None), [*module, *path], mindspore)
                if DEPRECATED.search(real.__doc__ or "") and ".".join(path) not in IRREPLACEABLE:
                    yield ".".join(["mindspore", *module, *path])


if __name__ == "__main__":
    if names := list(deprecated()):
        sys.exit(f"MindSpore has deprecated {', '.join(names)}. Call something else, and take them out of the stubs.")
    # It lists the characters of its version among its names, and stubtest imports them all.
    mindspore.__all__ = [name for name in mindspore.__all__ if hasattr(mindspore, name)]
    os.environ["MYPYPATH"] = str(FOLDER)
    options = ["mindspore", "--ignore-missing-stub", "--concise", "--allowlist", str(FOLDER / "allowlist.txt")]
    sys.exit(stubtest.test_stubs(stubtest.parse_options(options)))
