"""What `doctor` says of the C libraries: which of them this install lacks, and what that costs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from hyper_parallel import native
from hyper_parallel.cli._trial import Finding
from hyper_parallel.custom_ops import library, multicore
from hyper_parallel.transport import shmem

# What each is called, how it is opened, and what happens without it.
_COMPONENTS: dict[str, tuple[Callable[[], object], str]] = {
    "C kernels": (
        lambda: library.Library(Path(os.environ.get("HYPER_PARALLEL_CUSTOM_OPS_LIBRARY") or library.INSTALLED)),
        "a small step on the CPU takes several times as long on MindSpore, whose memory also grows faster, and a "
        "little longer on torch",
    ),
    "C shmem": (shmem.open_library, "small collectives take twice as long, in every job that this rank joins"),
    "C multicore": (multicore.open_library, "taking tokens to their experts and back takes twice as long or more"),
}


def check_libraries() -> Iterator[Finding]:
    for subject, (open_it, cost) in _COMPONENTS.items():
        if native.is_switched_off():
            yield Finding("absent", subject, f"switched off, so {cost}", f"Unset {native.SWITCH}.")
            continue
        try:
            open_it()
        except (FileNotFoundError, library.ExtensionMissingError):
            yield Finding("absent", subject, f"not built, so {cost}", native.HOW_TO_BUILD)
        except (OSError, library.ExtensionError) as error:
            yield Finding("warning", subject, f"unusable ({error.__cause__ or error}), so {cost}", native.HOW_TO_BUILD)
        else:
            yield Finding("ok", subject, "built")
