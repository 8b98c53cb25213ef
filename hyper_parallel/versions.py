"""The versions of libraries that we need: pyproject.toml's bounds, and later ones for a few features."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Iterator
from importlib import metadata
from typing import NamedTuple

from hyper_parallel.errors import UsageError


class Need(NamedTuple):
    package: str
    version: str
    feature: str

    @property
    def fix(self) -> str:
        return f"pip install '{self.package}>={self.version}'"

    def shortfall(self) -> str | None:
        """None also if the package is missing, which its import will tell."""
        if not is_before(self.package, self.version):
            return None
        return f"{self.feature} needs {self.package} {self.version} or later, and this is {installed(self.package)}"

    def check(self, prefix: str = "") -> None:
        if shortfall := self.shortfall():
            raise UsageError(f"{prefix}{shortfall}. Run: {self.fix}")


SPLITTING = Need("transformers", "5.18", "A transformers model under tp, cp, pp, ep or a fused loss")
CONVERTING = Need("transformers", "5.18", "Reading files whose weights transformers renames or fuses")
# Earlier ones recompute a layer's hooks too, and ours cut the sequence and end a stage.
RECOMPUTING = Need("transformers", "5.27", "Recomputing a transformers model under cp or pp")
HUB_DATA = Need("huggingface_hub", "2.8", "A data set from the hub")
NEEDS = SPLITTING, CONVERTING, RECOMPUTING, HUB_DATA


def bounds() -> list[Need]:
    """Those that the package was installed with, of all its extras but the developers'."""
    try:
        lines = metadata.requires("hyper-parallel") or []
    except metadata.PackageNotFoundError:
        return []
    found = (re.match(r"([\w.-]+)[^;]*?>=\s*([\d.]+)", line) for line in lines if not re.search("== .dev.", line))
    return list(dict.fromkeys(Need(match[1], match[2], "hyper-parallel") for match in found if match))


@contextlib.contextmanager
def blaming(package: str) -> Iterator[None]:
    """A version below its bound may well do the work, so it is refused only once it lacks a name or an argument."""
    try:
        yield
    except (AttributeError, TypeError) as error:
        for bound in (bound for bound in bounds() if bound.package == package):
            bound.check(f"{type(error).__name__}: {str(error).rstrip('.')}. ")
        raise


def installed(package: str) -> str:
    """Empty if it is not. It imports nothing."""
    try:
        return str(getattr(sys.modules.get(package), "__version__", None) or metadata.version(package) or "")
    except metadata.PackageNotFoundError:
        return ""


def is_before(package: str, version: str) -> bool:
    return bool(found := installed(package)) and _numbers(found) < _numbers(version)


def _numbers(version: str) -> tuple[int, ...]:
    return (*map(int, re.findall(r"\d+", re.split(r"[^\d.]", version)[0])), 0, 0, 0)[:3]
