"""build.sh, and the wheels that it and pip make."""

import re
import shutil
import subprocess
import sys
import tarfile
import zipfile

import pytest

from tests.harness.pool import ROOT, clean_environment

LIBRARY = "hyper_parallel/custom_ops/libhyper_parallel_ops.so"
LIBRARIES = [f"libhyper_parallel_{name}.so" for name in ("multicore", "ops", "shmem")]


def _build(folder, *arguments, **variables):
    environment = clean_environment(PYTHON=sys.executable, **variables)
    command = ["bash", ROOT / "build.sh", "--output", folder, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_wheel_carries_libraries_that_load_with_no_compiler(compiler, tmp_path):
    options = "--multicore all --shmem all --custom-ops on --strict on"
    result = _build(tmp_path, *options.split(), CFLAGS="-O0 -Werror")
    assert result.returncode == 0, result.stderr
    (wheel,) = tmp_path.glob("*.whl")
    assert "-py3-none-" in wheel.name
    assert not wheel.name.endswith("-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    script = (
        "from hyper_parallel.custom_ops import library, multicore; from hyper_parallel.transport import shmem; "
        "library.Library(library.INSTALLED); multicore.open_library(); shmem.open_library(); print(library.INSTALLED)"
    )
    environment = clean_environment(PYTHONPATH=str(tmp_path / "site"), PATH="")
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=tmp_path, text=True)
    assert printed.strip() == str(tmp_path / "site" / LIBRARY)


def test_a_wheel_is_built_without_a_compiler_and_tries_only_what_is_on(tmp_path):
    result = _build(tmp_path, "--custom-ops", "off", "--shmem=off", "--strict=off", CC="false")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"(\S+) did not compile", result.stderr) == ["libhyper_parallel_multicore.so"]
    (wheel,) = tmp_path.glob("*-py3-none-any.whl")
    assert not _libraries(zipfile.ZipFile(wheel).namelist())


def test_in_place_adds_what_is_on_and_removes_what_is_off(compiler, tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    (tmp_path / LIBRARY).parent.mkdir(parents=True)
    (tmp_path / LIBRARY).touch()
    options = "--in-place --multicore off --custom-ops off --strict on"
    command = ["bash", shutil.copy(ROOT / "build.sh", tmp_path), *options.split()]
    subprocess.run(command, env=clean_environment(CFLAGS="-O0"), check=True)
    assert _libraries((tmp_path / LIBRARY).parent.iterdir()) == ["libhyper_parallel_shmem.so"]


def _hook(name, source, output, **variables):
    """What pip calls in a source tree."""
    script = f"from setuptools import build_meta; build_meta.{name}({str(output)!r})"
    environment = clean_environment(PYTHONPATH="", CFLAGS="-O0", **variables)
    subprocess.run([sys.executable, "-c", script], cwd=source, env=environment, check=True, capture_output=True)
    (made,) = output.iterdir()
    return made


def _libraries(names):
    return sorted(str(name).rpartition("/")[2] for name in names if str(name).endswith(".so"))


@pytest.mark.slow
def test_pip_compiles_where_it_can_and_leaves_no_stale_library_where_it_cannot(compiler, tmp_path):
    clone = tmp_path / "clone"
    for name in ("csrc", "hyper_parallel/custom_ops"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "MANIFEST.in", "README.md", "hyper_parallel/__init__.py"):
        shutil.copy(ROOT / name, clone / name)
    _hook("build_editable", clone, tmp_path / "editable")
    assert _libraries((clone / LIBRARY).parent.iterdir()) == LIBRARIES
    with tarfile.open(_hook("build_sdist", clone, tmp_path / "sdist")) as sdist:
        assert not _libraries(sdist.getnames())
    shutil.unpack_archive(next((tmp_path / "sdist").iterdir()), tmp_path / "unpacked")
    (source,) = (tmp_path / "unpacked").iterdir()
    assert _libraries(zipfile.ZipFile(_hook("build_wheel", source, tmp_path / "with")).namelist()) == LIBRARIES
    assert not _libraries(zipfile.ZipFile(_hook("build_wheel", source, tmp_path / "without", PATH="")).namelist())


def test_strict_makes_a_failed_compile_fatal(tmp_path):
    result = _build(tmp_path, "--strict", "on", CC="false")
    assert result.returncode == 1
    assert "did not compile" in result.stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "arguments", [["--strict"], ["--custom-ops", "yes"], ["--shmem", "on"], ["--multicore"], ["--fast"], ["--output"]]
)
def test_bad_arguments(tmp_path, arguments):
    result = _build(tmp_path, *arguments)
    assert result.returncode == 2
    assert arguments[0] in result.stderr
