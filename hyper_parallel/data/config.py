"""The `data` section of a run's config."""

from __future__ import annotations

from typing import Literal

from pydantic import Field, ValidationError, field_validator, model_validator
from typing_extensions import Self

from hyper_parallel.models.config import Section


class WeightedSource(Section):
    path: str | list[str] = Field(min_length=1)
    weight: float = Field(gt=0, allow_inf_nan=False)


class DataConfig(Section):
    train_path: str | list[str] | list[WeightedSource] | None = Field(
        None,
        description="Files, folders, globs or hub names, or a mix: a list of `{path, weight}`. By default, Python's "
        "own documentation.",
    )
    eval_path: str | list[str] | None = Field(None, description="Held-out files, named in the same way.")
    eval_ratio: float = Field(0.0, ge=0, lt=1, description="Or hold out this share of `train_path`, from its end.")
    format: Literal["auto", "text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"] = Field(
        "auto", description="`auto` goes by each file's content and suffix."
    )
    row_shape: Literal["auto", "messages", "text", "input_ids", "sharegpt", "prompt_completion", "alpaca"] = Field(
        "auto", description="Which keys of a row are read. `auto` takes the first of these shapes that it has."
    )
    text_field: str = Field("text", description="The key of a row that holds its text.")
    messages_field: str = Field("messages", description="The key of a row that holds a chat.")
    prompt_field: str = Field("prompt", description="The key of a row that holds a prompt.")
    completion_field: str = Field("completion", description="The key of a row that holds the answer to that prompt.")
    roles: dict[str, str] = Field({}, description="Your own roles, each with the role that the template is given.")
    chat_template_path: str | None = Field(None, description="A Jinja chat template; by default, the tokenizer's.")
    cache_dir: str | None = Field(None, description="Where tokens are kept; by default, `~/.cache/hyper_parallel`.")
    max_seq_len: int = Field(128, ge=1, le=1 << 24, description="Tokens in a sample.")
    packing: Literal["auto", "whole", "concatenate", "none"] = Field(
        "auto", description="How documents fill a sample. `auto` is `whole` for chats and `concatenate` for text."
    )
    too_long: Literal["cut", "drop"] = Field(
        "cut", description="What happens to a chat that is longer than a sample, unless chats are concatenated."
    )

    @field_validator("train_path", mode="before")
    @classmethod
    def _check_mix(cls, value: object) -> object:
        """One sentence, in place of one for each type that it fails to be."""
        entries = value if isinstance(value, list) else [value]
        if not any(isinstance(entry, dict) for entry in entries):
            return value
        for entry in entries:
            try:
                WeightedSource.model_validate(entry)
            except ValidationError:
                raise ValueError(
                    f"Each source of a mix needs a path and a weight over 0, as in {{path: a.jsonl, weight: 2}}, not "
                    f"{entry!r:.100}."
                ) from None
        return entries

    @field_validator("eval_path", mode="before")
    @classmethod
    def _check_is_no_mix(cls, value: object) -> object:
        if any(isinstance(entry, dict) for entry in (value if isinstance(value, list) else [value])):
            raise ValueError("Each held-out label counts once, so it takes no weights. List plain paths.")
        return value

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if [] in (self.train_path, self.eval_path):
            raise ValueError("A list of paths is empty. Name a file, or leave the key out.")
        if self.eval_path is not None and self.eval_ratio:
            raise ValueError("eval_path and eval_ratio both choose what is held out. Keep one.")
        return self
