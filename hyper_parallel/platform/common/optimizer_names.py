"""The optimizers whose update of one element depends on others, and so would be wrong on a shard."""

from __future__ import annotations

_NOT_ELEMENTWISE = ("adafactor", "muon", "lbfgs", "lamb", "lars", "shampoo", "soap", "novograd", "adamp", "galore")


def refuse_unless_elementwise(optimizer: object) -> None:
    for kind in type(optimizer).__mro__:
        name = kind.__name__.lower().replace("lambda", "")
        if any(known in name for known in _NOT_ELEMENTWISE) and "adampl" not in name:
            raise TypeError(
                f"{type(optimizer).__name__} looks at a weight as a whole, but would see only this rank's shard. Use "
                "an elementwise optimizer such as AdamW or SGD for sharded parameters."
            )
