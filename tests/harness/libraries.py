"""Fixtures that compile C libraries of the tests' own, so that it does not matter whether any is installed."""

import os
import shutil
import subprocess

import pytest

from tests.harness.pool import ROOT

COMPILER = (os.environ.get("CC") or "cc").split()


@pytest.fixture(scope="session")
def compiler():
    if shutil.which(COMPILER[0]) is None:
        pytest.skip("there is no C compiler, and the package works without one")


@pytest.fixture(scope="session")
def components(compiler, tmp_path_factory):
    """A folder to stand in for `native.FOLDER`, with the shmem and multicore libraries."""
    folder = tmp_path_factory.mktemp("components")
    for name in ("shmem", "multicore"):
        subprocess.run(
            ["bash", ROOT / "csrc" / "compile.sh", folder / f"libhyper_parallel_{name}.so", name], check=True
        )
    return folder
