"""Compiles native/ against the installed torch, once for each content."""

import fcntl
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

SOURCES = Path(__file__).with_name("native")
FLAGS = ("-std=c++20", "-O0", "-shared", "-fPIC", "-w")


def cache():
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hyper_parallel")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def library():
    import torch

    content = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256(repr((content, FLAGS, torch.__version__, torch.version.git_version)).encode()).hexdigest()
    built = cache() / f"simulator-{key[:16]}.so"
    if not built.exists():
        with built.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # all ranks come at once, and one builds
            if not built.exists():
                _compile(Path(torch.__file__).parent, built)
    return built


def _compile(torch_root, built):
    if not shutil.which("g++"):
        raise RuntimeError("The simulated device is written in C++. Install g++.")
    includes = f"-I{torch_root}/include", f"-I{sys.prefix}/include"  # conda keeps torch's headers in the second
    part, links = built.with_suffix(".part"), (f"-L{torch_root}/lib", "-lc10", "-ltorch_cpu")
    subprocess.run(["g++", *FLAGS, *includes, SOURCES / "device.cpp", *links, "-o", part], check=True)
    part.replace(built)


if __name__ == "__main__":
    print(library())
