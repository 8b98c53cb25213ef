"""A script gets the kernels unasked, so whatever was right on the portable ops must stay right."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import hyper_parallel as hp
from hyper_parallel import custom_ops, native
from hyper_parallel.cli._libraries import check_libraries
from hyper_parallel.custom_ops.cpu import OPS
from tests.custom_ops import test_kernels
from tests.custom_ops.support import nothing_loaded

LIBRARY = "HYPER_PARALLEL_CUSTOM_OPS_LIBRARY"


def first_use(before, components):
    native.FOLDER = components
    if before == "unload":
        custom_ops.unload()
    assert custom_ops.loaded() == {}
    ones = hp.get_platform().memory.from_numpy(np.ones(2, "f"), "cpu")
    assert float(hp.platform.ops.swiglu(ones, ones)[0]) == pytest.approx(0.7310586)
    at_first = custom_ops.loaded()
    os.environ[native.SWITCH] = "off"
    assert custom_ops.enable_if_available() == {}
    return [name for name, ops in at_first.items() if {"swiglu", "permute_tokens"} & set(ops)]


@pytest.mark.parametrize(
    ("before", "loaded"), [("auto", ["cpu", "multicore"]), ("off", []), ("unload", []), ("gone", ["multicore"])]
)
def test_the_first_use_of_a_framework_loads_them(pool, backend, built, components, before, loaded):
    switch = {"off": "off", "gone": "on"}.get(before, "auto")  # even "on" raises only when the script asks
    path = built.with_name("gone.so") if before == "gone" else built
    ranks = pool.fresh(backend, 1, **{native.SWITCH: switch, LIBRARY: str(path)})
    try:
        assert ranks.run(first_use, before, components) == [loaded]
    finally:
        ranks.close()


def _agree(built, compute):
    to_numpy = hp.get_platform().memory.to_numpy
    with nothing_loaded():
        expected = list(map(to_numpy, compute()))
        custom_ops.load(path=built, ops=OPS)
        for ours, theirs in zip(map(to_numpy, compute()), expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-3 * max(1, abs(theirs).max()))


def _gradients(function, inputs):
    """They can be differentiated again."""
    if hp.get_platform().name == "mindspore":
        import mindspore

        grads = mindspore.grad(function, tuple(range(len(inputs))))(*inputs)
        return grads if isinstance(grads, tuple) else (grads,)
    import torch

    return torch.autograd.grad(function(*[x.requires_grad_() for x in inputs]), inputs, create_graph=True)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("op", [op for op in OPS if op != "adamw"])
def test_second_derivatives_match_finite_differences(platform, built, op):
    rng = np.random.default_rng(len(op))
    with nothing_loaded():
        custom_ops.load(path=built, ops=OPS)
        for _ in range(6 if op == "attention" else 2):
            shapes, call = getattr(test_kernels, f"_{op}")(rng, lambda: int(rng.choice((2, 3, 7))))
            _check_second_derivative(platform, partial(call, getattr(platform.ops, op)), shapes, rng)


def _check_second_derivative(platform, function, shapes, rng):
    ops, step = platform.ops, 2e-3
    arrays, directions = ([rng.normal(size=shape) / 4 for shape in shapes] for _ in range(2))

    def energy(*inputs):
        output = function(*inputs)
        return ops.sum(output * output)

    def along(*inputs):
        return sum(ops.sum(g * test_kernels._tensor(d)) for g, d in zip(_gradients(energy, inputs), directions))

    def at(shift, function):
        inputs = [test_kernels._tensor(array + shift * d) for array, d in zip(arrays, directions)]
        return map(platform.memory.to_numpy, _gradients(function, inputs))

    for found, ahead, behind in zip(at(0, along), at(step, energy), at(-step, energy), strict=True):
        expected = (ahead - behind) / (2 * step)
        np.testing.assert_allclose(found, expected, atol=2e-2 * abs(expected).max())
    leaves = [platform.modules.new_parameter(test_kernels._tensor(array)) for array in arrays]
    for recorded, raw in zip(at(0, energy), platform.autograd.value_and_grad(lambda: energy(*leaves), leaves)[1]):
        np.testing.assert_allclose(recorded, platform.memory.to_numpy(raw), atol=1e-4 * abs(recorded).max())


def _block(x):
    ops = hp.get_platform().ops
    return ops.swiglu(ops.rms_norm(x, x[0], 1e-3), x)


def _torch_tools():
    import torch
    from torch.autograd import forward_ad
    from torch.fx.experimental.proxy_tensor import make_fx

    x, other = torch.linspace(-1, 2, 8).reshape(2, 4), torch.linspace(3, 1, 8).reshape(2, 4)
    torch.compiler.reset()
    yield torch.compile(_block, backend="aot_eager", fullgraph=True)(x)
    yield make_fx(_block)(x)(other)
    traced = torch.jit.trace(_block, x)
    assert "PythonOp" not in str([node.kind() for node in traced.graph.nodes()])  # it could not be saved
    yield traced(other)
    yield torch.func.hessian(lambda x: _block(x).sum())(x)
    yield torch.autograd.functional.jacobian(_block, x, vectorize=True)
    with forward_ad.dual_level():
        yield forward_ad.unpack_dual(_block(forward_ad.make_dual(x, other))).tangent
    with torch.autocast("cpu"):
        yield hp.platform.ops.linear(_block(x), other).float()
    yield from torch.autograd.grad(_block(x.requires_grad_()).sgn().sum(), x)  # a gradient that has no memory


def _mindspore_tools():
    import mindspore

    x, other = (mindspore.Tensor(np.linspace(start, 2, 8, dtype="f").reshape(2, 4)) for start in (-1, 5))
    linear = hp.nn.Linear(4, 3, init=hp.nn.Init(1, std=1))

    def project(x):
        return linear(x)

    def block(x):
        return hp.platform.ops.swiglu(linear(x), linear(x))

    with ThreadPoolExecutor(1) as thread:  # tracing wants the source of every frame, and `python -m` has one without
        for compiled in (mindspore.jit(project), mindspore.jit(block, capture_mode="trace")):
            yield from list(thread.map(compiled, (x, other)))


@pytest.mark.slow
@pytest.mark.ranks(1, fresh=True)
def test_compilers_and_transforms_see_the_portable_ops(platform, built):
    _agree(built, {"torch": _torch_tools, "mindspore": _mindspore_tools}[platform.name])


def test_doctor_says_what_is_missing_and_what_that_costs(built, components, tmp_path, monkeypatch):
    def findings(kernels, folder, switch="auto"):
        monkeypatch.setenv(native.SWITCH, switch)
        monkeypatch.setenv(LIBRARY, str(kernels))
        monkeypatch.setattr(native, "FOLDER", folder)
        return list(check_libraries())

    for name in ("ops", "shmem", "multicore"):
        (tmp_path / native.path_of(name).name).write_text("not a library")
    assert [finding.status for finding in findings(built, components)] == ["ok"] * 3
    for found, status, words, fix in (
        (findings(tmp_path / "gone.so", tmp_path / "gone"), "absent", "not built", "gcc or clang"),
        (findings(tmp_path / native.path_of("ops").name, tmp_path), "warning", "unusable", "gcc or clang"),
        (findings(built, components, "off"), "absent", "switched off", f"Unset {native.SWITCH}"),
    ):
        assert [finding.status for finding in found] == [status] * 3
        assert all(f.detail.startswith(words) and "as long" in f.detail and fix in f.fix for f in found)
