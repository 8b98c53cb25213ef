"""These tests compile a library of their own, so it does not matter whether one is installed."""

import subprocess

import pytest

from tests.harness.pool import ROOT


@pytest.fixture(scope="session")
def built(compiler, tmp_path_factory):
    path = tmp_path_factory.mktemp("custom_ops") / "kernels.so"
    subprocess.run(["bash", ROOT / "csrc" / "compile.sh", path], check=True)
    return path
