"""`hyper-parallel doctor`, on this installation and on broken ones that the tests lay over it."""

import json
import subprocess
import sys

import pytest

from hyper_parallel.cli import _checkup, _trial, main
from tests.harness.pool import clean_environment


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a package ahead of any real one, for this process and those that it starts."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path}:{clean_environment()['PYTHONPATH']}")

    def install(name, version, code=None):
        (tmp_path / f"{name}-{version}.dist-info").mkdir()
        (tmp_path / f"{name}-{version}.dist-info" / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if code is not None:
            (tmp_path / f"{name}.py").write_text(code)

    return install


def problems(capsys, backend):
    status = main(["doctor", "--backend", backend, "--json"])
    found = [row for row in json.loads(capsys.readouterr().out) if row["status"] == "problem"]
    assert status == bool(found)
    return [f"{row['subject']}: {row['detail']} Fix: {row['fix']}" for row in found]


def test_a_sound_installation_passes_and_a_broken_extension_is_a_warning(backend, tmp_path):
    (tmp_path / "ops.so").write_text("not a library")
    environment = clean_environment(HYPER_PARALLEL_CUSTOM_OPS_LIBRARY=str(tmp_path / "ops.so"))
    environment.pop("HYPER_PARALLEL_CUSTOM_OPS", None)
    command = [sys.executable, "-m", "hyper_parallel", "doctor", "--backend", backend]
    doctor = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
    text = " ".join(doctor.stdout.split())
    assert doctor.returncode == 0 and text.endswith("No problems found."), doctor.stdout + doctor.stderr
    assert f"ok {backend} over shm two ranks agree" in text and f"{backend} over gloo" in text
    assert f"ok {backend} devices " in text and f"warning {backend} extensions The custom ops in" in text


def test_numpy_2_under_mindspore(install, capsys):
    install("mindspore", "2.10.0", "")
    install("numpy", "2.3.1")
    (problem,) = problems(capsys, "mindspore")
    assert "SystemError under numpy 2.3.1 Fix: pip install 'numpy<2'" in problem


def test_torch_npu_without_cann_or_for_another_torch(install, capsys, monkeypatch, tmp_path):
    install("torch", "2.13.0+cpu", "")
    install("torch_npu", "2.9.0.post1")
    monkeypatch.delenv("TORCH_DEVICE_BACKEND_AUTOLOAD", raising=False)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    (problem,) = problems(capsys, "torch")
    assert "CANN is not found" in problem and "pip uninstall torch_npu" in problem
    (tmp_path / "libhccl.so").touch()
    assert problems(capsys, "torch") == [
        "torch_npu: 2.9.0.post1 is not for torch 2.13.0+cpu Fix: pip install 'torch_npu==2.13.*'"
    ]


@pytest.mark.parametrize(("name", "version"), [("torch", "2.8.0"), ("mindspore", "2.9.0")])
def test_a_version_that_we_do_not_support(install, capsys, name, version):
    install(name, version, "")
    assert f"{name}: {version} is " in problems(capsys, name)[0]


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise ImportError('libfoo.so: no such file')", "ImportError: libfoo.so: no such file"),
        ("import os; os.kill(os.getpid(), 9)", "it crashed (Killed)"),
        ("import time; time.sleep(60)", "it did not end in 1 s"),
    ],
)
def test_a_framework_that_fails_crashes_or_hangs_on_import(install, capsys, monkeypatch, code, words):
    install("torch", "2.13.0", code)
    monkeypatch.setenv("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
    monkeypatch.setattr(_trial, "SECONDS", 1 if "sleep" in code else 100)
    (problem,) = problems(capsys, "torch")
    assert f"its first op failed: {words}" in problem


def test_no_framework_at_all(monkeypatch, capsys):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    assert main(["doctor"]) == 1
    assert "Fix: In a clone of hyper-parallel, pip install '.[mindspore]'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "value"),
    [("HYPER_PARALLEL_" + key, "torhc") for key in ("PLATFORM", "TRANSPORT", "TIMEOUT")] + [("WORLD_SIZE", "2")],
)
def test_a_bad_variable(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    (finding,) = [finding for finding in _checkup.check_up([]) if finding.status == "problem"]
    assert (name if name != "WORLD_SIZE" else "RANK is not set") in finding.detail
