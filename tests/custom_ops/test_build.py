"""build.sh, and the wheels that it makes."""

import subprocess
import sys
import zipfile

import pytest

from tests.harness.pool import ROOT, clean_environment

LIBRARY = "hyper_parallel/custom_ops/libhyper_parallel_ops.so"


def _build(folder, *arguments, **variables):
    environment = clean_environment(PYTHON=sys.executable, **variables)
    command = ["bash", ROOT / "build.sh", "--output", folder, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_wheel_carries_a_library_that_loads_with_no_compiler(compiler, tmp_path):
    result = _build(tmp_path, "--custom-ops", "on", "--strict", "on", CFLAGS="-O0 -Werror")
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = "from hyper_parallel.custom_ops.library import *; Library(INSTALLED); print(INSTALLED)"
    environment = clean_environment(PYTHONPATH=str(tmp_path / "site"), PATH="")
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path, text=True)
    assert printed.strip() == str(tmp_path / "site" / LIBRARY)


@pytest.mark.parametrize(("custom_ops", "strict"), [("off", "on"), ("on", "off")])
def test_a_wheel_is_built_without_a_compiler(tmp_path, custom_ops, strict):
    result = _build(tmp_path, "--custom-ops", custom_ops, f"--strict={strict}", CC="false")
    assert result.returncode == 0, result.stderr
    assert ("did not compile" in result.stderr) == (custom_ops == "on")
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert LIBRARY not in zipfile.ZipFile(wheel).namelist()


def test_strict_makes_a_failed_compile_fatal(tmp_path):
    result = _build(tmp_path, "--strict", "on", CC="false")
    assert result.returncode == 1
    assert "did not compile" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("arguments", [["--strict"], ["--custom-ops", "yes"], ["--fast"], ["--output"]])
def test_bad_arguments(tmp_path, arguments):
    result = _build(tmp_path, *arguments)
    assert result.returncode == 2
    assert arguments[0] in result.stderr
