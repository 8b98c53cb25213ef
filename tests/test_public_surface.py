"""What users may rely on. A line of public_surface.txt may gain optional arguments, and is never removed."""

import functools
import importlib
import inspect
from pathlib import Path
from typing import Protocol, get_origin

import pytest

PINNED = Path(__file__).with_name("public_surface.txt")
PACKAGES = (
    "",
    ".checkpoint",
    ".custom_ops",
    ".integrations",
    ".models",
    ".nn",
    ".platform",
    ".recompute",
    ".symmetric_memory",
    ".trainer",
)


def arguments(function):
    """Names, order and kinds, with `=` where there is a default."""
    words, stars = [], {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        words.append(stars.get(parameter.kind, "") + name + "=" * (parameter.default is not parameter.empty))
    return f"({', '.join(word for word in words if word != 'self')})"


def describe(name, value, exported):
    if not inspect.isclass(value):
        yield name + (arguments(value) if callable(value) and not get_origin(value) else "")
        return
    inherited = {base for parent in value.__mro__[1:] if parent in exported for base in parent.__mro__}
    ours = [base for base in value.__mro__ if base.__module__.startswith("hyper_parallel") and base not in inherited]
    members = {key: member for base in reversed(ours) for key, member in vars(base).items()}
    yield name + (arguments(members["__init__"]) if "__init__" in members and Protocol not in value.__bases__ else "")
    for key, member in sorted(members.items()):
        if not key.startswith("_") and isinstance(member, (property, functools.cached_property)):
            yield f"{name}.{key}"
        elif not key.startswith("_") and inspect.isroutine(member):
            yield f"{name}.{key}{arguments(getattr(value, key))}"


def surface():
    packages = {suffix: importlib.import_module(f"hyper_parallel{suffix}") for suffix in PACKAGES}
    exported = {f"hp{suffix}.{n}": getattr(each, n) for suffix, each in packages.items() for n in sorted(each.__all__)}
    for name, value in exported.items():
        yield from describe(name, value, list(exported.values()))


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == PINNED.read_text().splitlines(), "to add to it, run: python -m tests.test_public_surface"


@pytest.mark.ranks(1)
def test_each_backend_exports_its_class(platform):
    backend = importlib.import_module(f"hyper_parallel.platform.{platform.name}")
    name = {"torch": "TorchPlatform", "mindspore": "MindSporePlatform"}[platform.name]
    assert sorted(backend.__all__) == [name, "create"] and type(platform) is getattr(backend, name)
    other = getattr(backend, name)()
    piece = other.memory.zeros((2,), "float32", "cpu") + 1
    assert other.memory.to_numpy(other.differentiable_all_reduce(piece, None)).tolist() == [1, 1]


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
