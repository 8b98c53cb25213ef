"""Loading, and each way in which it fails. Every case is built here."""

import contextlib
import importlib
import os
import shutil
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

from hyper_parallel import custom_ops
from hyper_parallel.custom_ops import ExtensionLoadError, ExtensionMissingError, ExtensionVersionError, library
from tests.custom_ops.support import nothing_loaded
from tests.harness.libraries import COMPILER

SWITCH, LIBRARY = "HYPER_PARALLEL_CUSTOM_OPS", "HYPER_PARALLEL_CUSTOM_OPS_LIBRARY"


def _compile(path, source):
    subprocess.run([*COMPILER, "-shared", "-fPIC", "-x", "c", "-", "-o", path], input=source.encode(), check=True)


FAULTS = {
    "missing": (ExtensionMissingError, lambda path, built: None),
    "text": (ExtensionLoadError, lambda path, built: path.write_text("not a library")),
    "empty": (ExtensionLoadError, lambda path, built: path.touch()),
    "folder": (ExtensionLoadError, lambda path, built: path.mkdir()),
    "truncated": (ExtensionLoadError, lambda path, built: path.write_bytes(built.read_bytes()[:9000])),
    "foreign": (ExtensionLoadError, lambda path, built: _compile(path, "int other;")),
    "unlinked": (ExtensionLoadError, lambda path, built: _compile(path, "int gone(void); int f(void){return gone();}")),
    "version": (ExtensionVersionError, lambda path, built: _compile(path, "long hp_abi_version(void){return 99;}")),
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("fault", FAULTS)
def test_each_failure_has_its_error_and_a_rebuild_cures_it(platform, built, tmp_path, fault):
    kind, make = FAULTS[fault]
    path, search_path = tmp_path / "kernels.so", list(sys.path)
    make(path, built)
    with nothing_loaded():
        custom_ops.load(path=built, ops=["swiglu"])
        swiglu = platform.ops.swiglu
        with pytest.raises(ImportError, match=r"bash build\.sh --custom-ops on") as caught:
            custom_ops.load(path=path)
        assert type(caught.value) is kind
        assert caught.value.__cause__ is not None
        assert custom_ops.loaded() == {"cpu": ("swiglu",)}
        assert platform.ops.swiglu is swiglu

        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        shutil.copy(built, path)
        assert custom_ops.load(path=path, ops=["linear"]) == ("linear",)
        assert "swiglu" not in vars(platform.ops)
    assert sys.path == search_path


@pytest.mark.ranks(1)
def test_the_switch(built, tmp_path):
    def enable(switch, path=""):
        custom_ops.unload()
        with mock.patch.dict(os.environ, {SWITCH: switch, LIBRARY: str(path)}):
            return list(custom_ops.enable_if_available())

    with nothing_loaded(), mock.patch.object(library, "INSTALLED", tmp_path / "none.so"), warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert enable("auto") == enable("off", built) == []
        assert enable("auto", built) == enable("on", built) == ["cpu"]
        with pytest.raises(ExtensionMissingError):
            enable("on")
        with pytest.warns(RuntimeWarning, match="do not load.*portable ops are used"):
            assert enable("auto", __file__) == []
        with pytest.raises(ValueError, match="auto, on or off"):
            enable("yes")
        with pytest.raises(ValueError, match="no kernel for"):
            custom_ops.load(path=built, ops=["softmax"])


GOOD = """
API_VERSION, BUILD_COMMAND, calls = 1, "make vendor", []

def register(registry):
    calls.append(1)
    __import__("time").sleep(0.05)
    registry.add("swiglu", lambda gate, up: gate * 0 + 42 if gate.ndim == 1 else NotImplemented)
"""
VENDORS = {
    "good": GOOD,
    "half": GOOD + "    registry.add('exp', abs)\n    raise OSError('no driver')\n",
    "unknown": GOOD + "    registry.add('swigloo', abs)\n",
    "unimportable": "import a_driver_that_is_not_there",
    "old": GOOD + "API_VERSION = 0\n",
}


@contextlib.contextmanager
def _vendors(folder):
    metadata = folder / "acme-1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    entries = "".join(f"{name} = acme_{name}\n" for name in VENDORS)
    (metadata / "entry_points.txt").write_text(f"[hyper_parallel.custom_ops]\n{entries}")
    for name, source in VENDORS.items():
        (folder / f"acme_{name}.py").write_text(source)
    importlib.invalidate_caches()
    with nothing_loaded(), mock.patch.object(sys, "path", [str(folder), *sys.path]):
        try:
            yield
        finally:
            for name in VENDORS:
                sys.modules.pop(f"acme_{name}", None)


@pytest.mark.ranks(1)
def test_a_vendor_goes_first_and_a_failed_one_leaves_the_others(platform, built, tmp_path):
    def swiglu(*shape):
        ones = platform.memory.from_numpy(np.ones(shape, "f"), "cpu")
        return platform.memory.to_numpy(platform.ops.swiglu(ones, ones)).item()

    with _vendors(tmp_path):
        custom_ops.load(path=built, ops=["swiglu"])
        assert custom_ops.load("good") == ("swiglu",)
        for name, kind, text in (
            ("half", ExtensionLoadError, "no driver.*make vendor"),
            ("unknown", ExtensionLoadError, "not a member of platform.ops"),
            ("unimportable", ExtensionLoadError, "Reinstall acme"),
            ("old", ExtensionVersionError, "API_VERSION is 0.*make vendor"),
            ("absent", ExtensionMissingError, "'good'"),
        ):
            with pytest.raises(kind, match=text) as caught:
                custom_ops.load(name)
            assert caught.value.__cause__ is not None
        assert custom_ops.loaded() == {"cpu": ("swiglu",), "good": ("swiglu",)}
        assert "exp" not in vars(platform.ops)
        assert (swiglu(1), swiglu(1, 1)) == pytest.approx((42, 0.7310586))
        custom_ops.unload("good")
        assert swiglu(1) == pytest.approx(0.7310586)
        with mock.patch.dict(os.environ, {SWITCH: "auto"}), pytest.warns(RuntimeWarning):
            assert list(custom_ops.enable_if_available()) == ["cpu", "good"]


@pytest.mark.ranks(1)
def test_concurrent_loads_register_once(built, tmp_path):
    names, start = ["good", "half", "cpu"] * 3, threading.Barrier(9)

    def load(name):
        start.wait()
        with contextlib.suppress(ExtensionLoadError):
            return custom_ops.load(name)

    with _vendors(tmp_path), mock.patch.dict(os.environ, {LIBRARY: str(built)}), ThreadPoolExecutor(9) as threads:
        results = list(threads.map(load, names))
        assert results == [("swiglu",), None, custom_ops.loaded()["cpu"]] * 3
        assert set(custom_ops.loaded()) == {"good", "cpu"}
        assert sys.modules["acme_good"].calls == [1]
