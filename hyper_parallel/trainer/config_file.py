"""Makes a Config of a YAML file and dotted overrides, or says in one line what is wrong with them."""

from __future__ import annotations

import difflib
import os
import re
import reprlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal, get_origin

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from hyper_parallel.data.text import read_text
from hyper_parallel.errors import UsageError
from hyper_parallel.models.spec import get_model_spec
from hyper_parallel.paths import local_path
from hyper_parallel.trainer.config import Config, dotted_fields, set_dotted
from hyper_parallel.transport.wire import Json

MOST_BYTES, MOST_VALUES, MOST_LEVELS = 1 << 20, 10_000, 16
_BUILT_IN = {"demo": Path(__file__).with_name("demo.yaml")}
_FIELDS = dotted_fields()
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_REAL = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
_NULLS = ("", "~", "null", "Null", "NULL")


def load_config(source: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file or "demo". An override is `--train.max_steps=10`; `=` may be a space."""
    path = local_path(source, "The config")
    if str(source) in _BUILT_IN and not path.is_file():
        path = _BUILT_IN[str(source)]
    tree = _parse(read_text(path, "The config", MOST_BYTES), str(source), "")
    if tree is None:
        raise UsageError(f"The config '{source}' is empty. To take every default, write {{}} in it.")
    if not isinstance(tree, dict):
        raise UsageError(
            f"The config '{source}' must hold the sections model, data and train, as in `train: {{seed: 1}}`."
        )
    return with_overrides(tree, overrides)


def with_overrides(tree: Json, overrides: Sequence[str]) -> Config:
    for key, text in _pairs(overrides):
        set_dotted(tree, key, text if _is_path(key) and text not in _NULLS else _parse(text, f"--{key}", key))
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        problems = [_describe(problem) for problem in error.errors()]
        more = f" ({len(problems) - 5} more problems follow.)" if len(problems) > 5 else ""
        raise UsageError(" ".join(problems[:5]) + more) from None
    get_model_spec(config.model.name)
    return config


def _pairs(overrides: Sequence[str]) -> Iterator[tuple[str, str]]:
    words = iter(overrides)
    for word in words:
        key, equals, text = word.removeprefix("--").partition("=")
        value = text if equals else next(words, None) if word.startswith("--") else None
        if value is None or not key or key.count(".") > MOST_LEVELS or (not equals and value.startswith("--")):
            raise UsageError(f"{word!r} is not an override. Write a key and a value, as in --train.max_steps=10.")
        yield key.replace("-", "_"), value


def _parse(text: str, source: str, key: str) -> object:
    try:
        documents = [node for node in yaml.compose_all(text, yaml.BaseLoader) if node.value != ""]
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{source}, line {mark.line + 1}" if mark else source
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = " Indent with spaces." if "\\t" in problem else ""
        hint = hint or (" It has no-break spaces: replace them with plain ones." if "\xa0" in text else "")
        raise UsageError(f"{place} is not valid YAML: {problem}.{hint}") from None
    except RecursionError:
        raise UsageError(f"{source} nests deeper than {MOST_LEVELS} levels.") from None
    if len(documents) > 1:
        raise UsageError(f"{source} holds {len(documents)} YAML documents. Keep one.")
    return _Reader(source).value(documents[0] if documents else yaml.ScalarNode("", ""), key, 0)


class _Reader:
    """Reads scalars as YAML 1.2 does. Under PyYAML's own rules `1e-3` is text, `off` is false and `010` is 8."""

    def __init__(self, source: str) -> None:
        self._source, self._count = source, 0

    def value(self, node: yaml.Node, key: str, level: int) -> object:
        self._count += 1
        if self._count > MOST_VALUES or level > MOST_LEVELS:
            raise UsageError(
                f"{self._source} has over {MOST_VALUES} values, or nests deeper than {MOST_LEVELS} levels."
            )
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, key, level)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, f"{key}[]", level + 1) for item in node.value]
        return node.value if getattr(node, "style", None) else _scalar(node.value, key)

    def _mapping(self, node: yaml.MappingNode, key: str, level: int) -> Json:
        own: Json = {}
        merged: Json = {}
        for name_node, value_node in node.value:
            name, place = name_node.value, f"{self._source}, line {name_node.start_mark.line + 1}"
            if not isinstance(name, str):
                raise UsageError(f"{place}: a key must be a plain name.")
            if name in own:
                raise UsageError(f"{place}: {name!r} is given twice. Keep one.")
            value = self.value(value_node, key if name == "<<" else f"{key}.{name}".lstrip("."), level + 1)
            if name == "<<" and isinstance(value, dict):
                merged.update(value)
            else:
                own[name] = value
        return {**merged, **own}


def _scalar(text: str, key: str) -> object:
    field = _FIELDS.get(key)
    default = field.default if field else None
    if text in _NULLS:
        return {} if isinstance(default, BaseModel) else None
    if _is_path(key):
        return text
    if field and get_origin(field.annotation) is Literal and text.lower() != "false":
        return text.lower()
    if text.lower() in ("true", "false") and type(default) not in (int, float):  # pydantic would take true for 1
        return text.lower() == "true"
    return int(text) if _INTEGER.fullmatch(text) else float(text) if _REAL.fullmatch(text) else text


def _is_path(key: str) -> bool:
    return key.endswith(("_path", "_path[]", "_path[].path", "_path[].path[]", "_dir", "_field"))


def _describe(problem: ErrorDetails) -> str:
    key = ".".join(map(str, problem["loc"]))
    given = "empty" if problem["input"] is None else reprlib.repr(problem["input"])
    if problem["type"] == "extra_forbidden":
        return f"Unknown key {key!r}. {_suggestion(key)}"
    if problem["type"] == "value_error":
        return f"{key}: {problem['ctx']['error']}"
    if problem["type"] == "model_type":
        return f"{key} is a section, so it takes keys and not {given}. {_choices(key)}"
    return f"{key} {problem['msg'].removeprefix('Input ')}, not {given}."


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    elsewhere = [known for known in _FIELDS if known.endswith(f".{name}") and known != key]
    for candidates in (_names_in(section), [known.rpartition(".")[2] for known in _FIELDS]):
        for close in difflib.get_close_matches(name.lower(), candidates, n=1, cutoff=0.7):
            sibling = f"{section}.{close}".lstrip(".")
            anywhere = next(known for known in _FIELDS if f".{known}".endswith(f".{close}"))
            guess = elsewhere[0] if elsewhere else sibling if sibling in _FIELDS else anywhere
            return "In a file, nest the sections." if guess == key else f"Did you mean {guess!r}?"
    return _choices(section)


def _names_in(section: str) -> list[str]:
    return [name for parent, _, name in (known.rpartition(".") for known in _FIELDS) if parent == section]


def _choices(section: str) -> str:
    return f"The keys here are {', '.join(_names_in(section))}."
