"""The tokenizer that AutoTokenizer makes of some files, which for many families is not their tokenizer.json.

transformers takes seconds to import and brings torch along. So it is asked once, in a process of its own.
"""

from __future__ import annotations

import contextlib
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from hyper_parallel.models.huggingface.source import (
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_TEMPLATE,
    TEMPLATE,
    TEMPLATES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Source,
    hf_library,
    with_config,
)
from hyper_parallel.transport.wire import Json

_VERSION = 1  # raise it when the same files would give another answer
_GENERIC = ("PreTrainedTokenizerFast", "TokenizersBackend")
_DECISIVE = ("model_type", "model_name", "tokenizer_class")  # what AutoTokenizer goes by in config.json
_WITHOUT_TORCH = f"import sys; sys.modules['torch'] = None; from {__name__} import _serve; _serve(*sys.argv[1:])"
Files = Mapping[str, bytes]


class Resolved(NamedTuple):
    content: str  # of a tokenizer.json that gives its ids as it is written
    special: dict[str, str]
    splits_special: bool = False  # whether special tokens in a text are taken as plain text


def resolve(files: Files, config: Json, hub: Source | None = None) -> Resolved:
    """`config` is that of the model beside the files. transformers knows some of the hub's models by name."""
    files = {name: content for name, content in files.items() if not _is_aside(name)}
    config = {key: config[key] for key in _DECISIVE if config.get(key)}
    if not config and (plain := _plain(files)):
        return plain
    if "transformers" not in sys.modules and importlib.util.find_spec("transformers") is None:
        raise ValueError("transformers is not installed. Install the `hf` extra.")
    versions = [importlib.metadata.version(name) for name in ("transformers", "tokenizers")]
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    identity = json.dumps([_VERSION, versions, digests, config, hub and hub.name], sort_keys=True)
    folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "hyper_parallel" / "tokenizers"
    kept = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:32]}.json"
    with contextlib.suppress(OSError, ValueError, TypeError):
        checksum, _, answer = kept.read_bytes().partition(b"\n")
        if checksum.decode() == hashlib.sha256(answer).hexdigest():
            return Resolved(*json.loads(answer))
    resolved = _ask(files, config, hub)
    with contextlib.suppress(OSError):  # it can be asked again
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            answer = json.dumps(resolved).encode()
            file.write(hashlib.sha256(answer).hexdigest().encode() + b"\n" + answer)
        os.replace(file.name, kept)
    return resolved


def resolve_source(source: Source, files: Files) -> Resolved:
    return resolve(files, source.json(CONFIG) or {}, None if source.folder else source)


def carried_over(source: Source, files: Files, config: Json) -> dict[str, bytes]:
    """The tokenizer's files for a model with `config`, such that AutoTokenizer gives the ids that it gave before."""
    before = source.json(CONFIG) or {}
    if source.folder and all(before.get(key) == config.get(key) for key in _DECISIVE):
        return dict(files)
    try:
        return files_giving(resolve_source(source, files), files, config)
    except ValueError:  # it gave none
        return with_config(dict(files))


def files_giving(wanted: Resolved, files: Files, config: Json) -> dict[str, bytes]:
    """`files` themselves if they do beside `config`. Else ones that tell AutoTokenizer to rebuild nothing."""
    given = settings_of(files)
    settings = {key: given[key] for key in given if key in ("chat_template", "model_max_length", "padding_side")}
    settings |= {"tokenizer_class": _GENERIC[0], **wanted.special}
    settings |= {"split_special_tokens": True} if wanted.splits_special else {}
    fixed = {name: content for name, content in files.items() if _is_aside(name)}
    fixed |= {TOKENIZER: wanted.content.encode(), TOKENIZER_CONFIG: json.dumps(settings, indent=2).encode()}
    fuller = fixed | {TOKENIZER_CONFIG: json.dumps(given | settings, indent=2).encode()}
    for candidate in (dict(files), fuller, fixed):
        try:
            if _rules(resolve(candidate, config)) == _rules(wanted):
                return candidate
        except ValueError:
            if candidate is fixed:  # there is nobody to ask, and no family but Qwen2 overrules these
                return fixed
    warnings.warn(
        f"AutoTokenizer rebuilds every tokenizer beside a {config.get('model_type')} model in that family's way, so it "
        "may give other ids than the model was trained on. Open this one with PreTrainedTokenizerFast.",
        stacklevel=2,
    )
    return fixed


def settings_of(files: Files, name: str = TOKENIZER_CONFIG) -> Json:
    try:
        settings = json.loads(files.get(name, b"{}"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON: {error}.") from None
    if not isinstance(settings, dict):
        raise ValueError(f"{name} holds no JSON object.")
    return settings


def parse(content: str, name: object = TOKENIZER) -> Any:
    library = hf_library("tokenizers", "A tokenizer")
    try:
        inner = library.Tokenizer.from_str(content)
    except Exception as error:  # it raises nothing narrower
        raise ValueError(f"{name} is not a {TOKENIZER}: {error}.") from None
    inner.no_truncation()  # a file may have been saved with these on
    inner.no_padding()
    return inner


def _is_aside(name: str) -> bool:
    return name in (TEMPLATE, PROCESSOR_TEMPLATE, GENERATION_CONFIG) or name.startswith(f"{TEMPLATES}/")


def _plain(files: Files) -> Resolved | None:
    """A tokenizer.json whose config names no family and declares nothing new needs no asking."""
    if files.keys() - {TOKENIZER_CONFIG} != {TOKENIZER}:
        return None
    settings, content = settings_of(files), files[TOKENIZER].decode("utf-8-sig")
    added = [token.get("content") for token in settings_of(files, TOKENIZER).get("added_tokens") or ()]
    special = {name: token for name, token in settings.items() if name.endswith("_token") and token in added}
    others = settings.keys() - {*special, "tokenizer_class", "chat_template", "model_max_length"}
    return None if others or settings.get("tokenizer_class") not in (None, *_GENERIC) else Resolved(content, special)


def _rules(resolved: Resolved) -> object:
    """All that decides ids. Without a post-processor, transformers adds one that does nothing."""
    inner = parse(resolved.content)
    rules = json.loads(inner.to_str())
    ends = inner.post_process(hf_library("tokenizers", "A tokenizer").Encoding()).ids
    added = [{**token, "special": None} for token in rules["added_tokens"]]
    return [rules[key] for key in ("normalizer", "pre_tokenizer", "model")], added, ends, resolved.splits_special


def _ask(files: Files, config: Json, hub: Source | None) -> Resolved:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in {**files, CONFIG: json.dumps(config).encode()}.items():
            Path(folder, name).write_bytes(content.removeprefix(b"\xef\xbb\xbf"))
        arguments = (hub.name, hub.revision or "main") if hub else (folder, "main")
        answer = Path(folder, "answer")
        if sys.modules.get("transformers"):
            _serve(str(answer), *arguments)
        else:
            command = [sys.executable, "-c", _WITHOUT_TORCH, str(answer), *arguments]
            paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
            done = subprocess.run(command, capture_output=True, env=os.environ | paths, cwd=folder, check=False)
            if not answer.exists():
                problem = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
                raise ValueError(f"transformers did not start: {problem or f'exit status {done.returncode}'}")
        found = json.loads(answer.read_bytes())
    if isinstance(found, str):
        raise ValueError(f"AutoTokenizer cannot read it. {found}")
    return Resolved(*found)


def _serve(answer: str, name: str, revision: str) -> None:
    found: object
    try:
        library = hf_library("transformers", "A tokenizer")
        theirs = library.AutoTokenizer.from_pretrained(
            name, revision=revision, local_files_only=True, trust_remote_code=False
        )
        special = {key: token for key, token in theirs.special_tokens_map.items() if isinstance(token, str)}
        found = Resolved(theirs.backend_tokenizer.to_str(), special, bool(theirs.split_special_tokens))
    except Exception as error:  # each family fails in its own way
        found = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    Path(answer).write_text(json.dumps(found), encoding="utf-8")
