"""A data set's repository on the Hugging Face hub. Only the files that are asked for are downloaded."""

from __future__ import annotations

import contextlib
import glob
from collections.abc import Iterator
from pathlib import Path

from hyper_parallel.errors import UsageError
from hyper_parallel.models.huggingface.source import hf_library
from hyper_parallel.versions import HUB_DATA

_LAYOUT = [".gitattributes", "README.md", "dataset_dict.json", "state.json", "*/state.json"]
_SECONDS_TO_ANSWER = 10


class Repository:
    """`absent` says that the name is no local path, which is the likelier mistake."""

    def __init__(self, name: str, revision: str | None, absent: str) -> None:
        self._hub = hf_library("huggingface_hub", f"{absent} As a hub name, it")
        HUB_DATA.check(f"{absent} ")
        self._name, self._absent, self._unanswered = name, absent, None
        self._options = {"repo_type": "dataset", "revision": revision}
        try:
            # Downloads wait and try again, which a mistyped path should not have to sit through.
            self._hub.HfApi().dataset_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:  # its errors share no base class
            self._unanswered = error
        with hf_library("huggingface_hub.utils", "The hub").disable_progress_bars():
            self.root = self._download(_LAYOUT)
        with self._named_failure():
            self.names = sorted(file.path for file in self._hub.get_cached_repo_tree(name, **self._options))

    def fetch(self, names: list[str]) -> list[Path]:
        is_cached = all((self.root / name).is_file() for name in names)
        root = self.root if is_cached else self._download([glob.escape(name) for name in names])
        return [root / name for name in names]

    def _download(self, patterns: list[str]) -> Path:
        options = {**self._options, "allow_patterns": patterns}
        with self._named_failure():
            return Path(self._hub.snapshot_download(self._name, local_files_only=bool(self._unanswered), **options))

    @contextlib.contextmanager
    def _named_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            cause = self._unanswered or error
            raise UsageError(
                f"{self._absent} Nor did the hub give a data set of that name: check the network and, for a gated "
                f"one, HF_TOKEN. {type(cause).__name__}: {(str(cause).splitlines() or [''])[0]}"
            ) from None
