"""What `doctor` looks at. It reads packages' metadata and imports no framework, since that is often what is broken."""

from __future__ import annotations

import ctypes.util
import importlib.util
import os
import platform
import re
import resource
import shutil
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path

from hyper_parallel.cli._libraries import check_libraries
from hyper_parallel.cli._trial import Finding, try_framework
from hyper_parallel.runtime.environment import read_launch
from hyper_parallel.runtime.process_group import timeout_seconds, transport_name
from hyper_parallel.transport.access import SECRET, named_interface, named_secret
from hyper_parallel.transport.cores import usable_cores
from hyper_parallel.versions import NEEDS, bounds

_ROOMY_SHM = 1 << 30
_ENOUGH_FILES = 1024
_OPTIONAL = ("tokenizers", "huggingface_hub", "safetensors", "transformers")


def check_up(frameworks: Sequence[str]) -> Iterator[Finding]:
    host = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {usable_cores()} cores"
    yield Finding("ok", "hyper-parallel", f"{_version('hyper-parallel') or 'not installed'}; {host}")
    installed = [name for name in frameworks if importlib.util.find_spec(name)]
    for name in frameworks:
        if name not in installed:
            status = "absent" if installed else "problem"
            yield Finding(status, name, "not installed", "" if installed else _install(name))
        elif known := list(_KNOWN_TROUBLE[name]()):
            yield from known
        else:
            yield from try_framework(name, _version(name))
    yield from check_libraries()
    yield _optional_libraries()
    yield from _old_libraries()
    yield from _limits()
    yield _settings()


def _torch_trouble() -> Iterator[Finding]:
    torch, adapter = _version("torch"), _version("torch_npu")
    if torch and _release(torch) < (2, 9):
        yield Finding("problem", "torch", f"{torch} is older than 2.9", "pip install 'torch>=2.9'")
    if not adapter or os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") == "0":
        return
    if not _has_cann():
        yield Finding(
            "problem",
            "torch_npu",
            f"{adapter} is installed but Ascend's CANN is not found, so `import torch` fails",
            "On an Ascend host, source CANN's set_env.sh. Elsewhere, pip uninstall torch_npu, or set "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0.",
        )
    elif torch and _release(torch) != _release(adapter):
        wanted = ".".join(map(str, _release(torch)))
        yield Finding(
            "problem", "torch_npu", f"{adapter} is not for torch {torch}", f"pip install 'torch_npu=={wanted}.*'"
        )


def _mindspore_trouble() -> Iterator[Finding]:
    mindspore, numpy = _version("mindspore"), _version("numpy")
    if mindspore and _release(mindspore) != (2, 10):
        yield Finding("problem", "mindspore", f"{mindspore} is not 2.10", "pip install 'mindspore==2.10.*'")
    if _release(numpy) >= (2, 0):
        detail = f"MindSpore's first op raises SystemError under numpy {numpy}"
        yield Finding("problem", "numpy", detail, "pip install 'numpy<2'")


_KNOWN_TROUBLE = {"torch": _torch_trouble, "mindspore": _mindspore_trouble}


def _has_cann() -> bool:
    folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    return any(os.path.exists(Path(folder, "libhccl.so")) for folder in folders) or bool(
        ctypes.util.find_library("hccl")
    )


def _optional_libraries() -> Finding:
    if missing := [name for name in _OPTIONAL if not _version(name)]:
        return Finding("absent", "Hugging Face", f"no {', '.join(missing)}; they come with the `hf` extra")
    return Finding("ok", "Hugging Face", ", ".join(f"{name} {_version(name)}" for name in _OPTIONAL))


def _old_libraries() -> Iterator[Finding]:
    """Warnings, since a job may never use the library or the feature. The frameworks have their own checks."""
    for need in (*bounds(), *NEEDS):
        if not need.package.startswith(tuple(_KNOWN_TROUBLE)) and (shortfall := need.shortfall()):
            yield Finding("warning", need.package, shortfall, need.fix)


def _limits() -> Iterator[Finding]:
    size = shutil.disk_usage("/dev/shm").total if os.path.isdir("/dev/shm") else 0
    if size >= _ROOMY_SHM:
        yield Finding("ok", "/dev/shm", f"{size >> 20:,} MiB")
    else:
        yield Finding(
            "warning",
            "/dev/shm",
            f"only {size >> 20} MiB. Our shm transport does not use it, but NCCL and torch's DataLoader workers do",
            "Start the container with --shm-size=8g or --ipc=host.",
        )
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    if 0 <= files < _ENOUGH_FILES:
        detail = f"at most {files}, and each rank holds about four for every other rank of its host"
        yield Finding("warning", "open files", detail, "ulimit -n 65536")


def _settings() -> Finding:
    try:
        launch = read_launch(os.environ)
        transport_name(None)
        timeout_seconds(None)
        named_secret()
        named_interface()
    except ValueError as error:
        return Finding("problem", "environment", str(error), "Correct that variable, or unset it.")
    chosen = os.environ.get("HYPER_PARALLEL_PLATFORM")
    if chosen and not (chosen in _KNOWN_TROUBLE and importlib.util.find_spec(chosen)):
        detail = f"HYPER_PARALLEL_PLATFORM is {chosen!r}, which is not an installed framework"
        return Finding("problem", "environment", detail, "Set it to torch or mindspore, or unset it.")
    names = sorted(name for name in os.environ if name.startswith("HYPER_PARALLEL_"))
    ours = [f"{name}={'(hidden)' if name == SECRET else os.environ[name]}" for name in names]
    place = f"rank {launch.rank} of {launch.size}" if launch.size > 1 else "no launcher"
    return Finding("ok", "environment", ", ".join([place, *ours]))


def _install(extra: str) -> str:
    return f"In a clone of hyper-parallel, pip install '.[{extra}]'"


def _version(package: str) -> str:
    try:
        return metadata.version(package) or ""
    except metadata.PackageNotFoundError:
        return ""


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))
