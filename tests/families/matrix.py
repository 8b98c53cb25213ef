"""Every family under every kind of parallelism, against one process. `--write` puts the table into the docs.

    python -m tests.families.matrix [--families llama,gpt2] [--columns tp,cp] [--write]

It fails if a cell is wrong, or ends in an error that is not one of our refusals.
"""

import argparse
import collections
import copy
import json
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import hyper_parallel as hp
from hyper_parallel import models
from hyper_parallel.errors import UsageError
from tests.families import compare
from tests.families.tiny import FAMILIES, model_of

COLUMNS = ("load", "tp", "cp", "ep", "pp", "fused")
DOC = Path(__file__).parents[2] / "docs" / "families.md"
_UNFINISHED = "the ranks died or hung"
_REASONS = {
    "plain linear head": "own loss",
    "no experts": "own experts",
    "recurrent layer.": "recurrent",
    "from token to token": "own mixing",
    "attention mask itself": "own mask",
    "chooses itself": "own mask",
    "numbers the tokens": "own positions",
    "no linear layers": "nothing to split",
    "one list of layers": "no plain stack",
    "do not map hidden": "no plain stack",
    "config counts": "no plain stack",
    "between its layers": "no plain stack",
    "use more of earlier": "shared state",
    "need more from": "shared state",
}


def cell(family, column, folder):
    import transformers

    from hyper_parallel.models.transformers.kernels import use_our_ops

    whole, mesh = model_of(family), compare.mesh_of(**{"dp" if column in ("load", "fused") else column: 2})
    if column == "ep" and not any("Expert" in type(module).__name__ for module in whole.modules()):
        return "-"
    kinds = [kind for kind in ("padded", "plain", "packed") if _takes(whole, kind)]
    kinds += ["plain"] * (3 - len(kinds))
    if column != "load":
        model = hp.parallelize(copy.deepcopy(whole), mesh, fused_loss=column == "fused")
        if column == "fused":  # as in the trainer
            use_our_ops(model)
        compare.assert_trains_alike(whole, mesh, kinds=kinds, model=model)
        return "yes"
    whole.save_pretrained(f"{folder}/{family}-{hp.get_rank()}")
    hp.barrier()
    with hp.init_empty_weights():
        config = transformers.AutoConfig.from_pretrained(f"{folder}/{family}-0")
        model = transformers.AutoModelForCausalLM.from_config(config).train()
    models.load_pretrained(hp.parallelize(model, mesh, recompute="full"), f"{folder}/{family}-0")
    compare.assert_trains_alike(whole, mesh, kinds=kinds, model=model)
    return "yes"


def _takes(model, kind):
    """Some families fail on a kind of batch in one process too."""
    try:
        return bool(copy.deepcopy(model)(**compare.batch(0, 0, kind)).loss.isfinite())
    except Exception:
        return False


def work(rank, cells, folder):
    import transformers

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()

    def note(*row):
        if rank == 0:
            with open(f"{folder}/cells", "a", encoding="utf-8") as file:
                print(json.dumps(row), file=file)
            if row[3] != _UNFINISHED:
                print(f"{time.perf_counter() - started:5.1f} s", *row, file=sys.stderr, flush=True)

    for family, column in cells:
        started = time.perf_counter()
        note(family, column, "CRASHES", _UNFINISHED)  # a later line replaces it
        try:
            note(family, column, cell(family, column, folder), "")
        except UsageError as error:
            reason = next((short for words, short in _REASONS.items() if words in str(error)), "refused")
            note(family, column, f"no: {reason}", str(error))
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            is_wrong = isinstance(error, AssertionError) and place.filename == compare.__file__
            note(
                family,
                column,
                "WRONG" if is_wrong else "CRASHES",
                f"{error!r:.300} at {Path(place.filename).name}:{place.lineno}",
            )
            if not is_wrong:
                raise  # the other rank may be anywhere


def run(cells):
    found = {}
    os.environ["HF_HUB_OFFLINE"] = "1"  # some families would look for a kernel
    os.environ.setdefault("HYPER_PARALLEL_TIMEOUT", "60")
    with tempfile.TemporaryDirectory() as folder:
        while left := [each for each in cells if each not in found]:
            try:
                hp.spawn(work, (left, folder), 2)
            except hp.RankFailedError:
                if not Path(folder, "cells").exists():
                    raise
            rows = map(json.loads, Path(folder, "cells").read_text(encoding="utf-8").splitlines())
            found |= {(family, column): (verdict, detail) for family, column, verdict, detail in rows}
            Path(folder, "cells").unlink()
    return found


def table(found, families, columns):
    def total(column):
        counts = collections.Counter(found[family, column][0] for family in families)
        return f"**{counts['yes']} of {len(families) - counts['-']}**"

    rows = [("`model_type`", *columns), ("---",) * (len(columns) + 1), ("**All**", *map(total, columns))]
    rows += [(family, *(found[family, column][0] for column in columns)) for family in families]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", type=lambda text: text.split(","), default=FAMILIES)
    parser.add_argument("--columns", type=lambda text: text.split(","), default=COLUMNS)
    parser.add_argument("--write", action="store_true")
    args = parser.parse_args()
    found = run([(family, column) for family in args.families for column in args.columns])
    print(text := table(found, args.families, args.columns))
    if args.write:
        DOC.write_text(
            re.sub(r"(?s)\| `model_type`.*", lambda _: text, DOC.read_text(encoding="utf-8")), encoding="utf-8"
        )
    sys.exit(any(verdict in ("WRONG", "CRASHES") for verdict, _ in found.values()))


if __name__ == "__main__":
    main()
