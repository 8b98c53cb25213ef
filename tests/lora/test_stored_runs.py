"""LoRA runs of each format go on as they would have. The files in fixtures/ must never be written again.

Each was stopped after step 2. later_losses.json has what the code that saved it went on to give.
"""

import json
import shutil
from pathlib import Path

import pytest

from hyper_parallel.checkpoint import Checkpoint
from hyper_parallel.trainer import Trainer, load_config
from tests.huggingface.support import reference_logits
from tests.lora.support import assert_near, peft_logits
from tests.trainer.runs import command
from tests.trainer.test_stored_runs import inside


def resume(folder, version):
    with inside(folder):
        return [row["loss"] for row in Trainer(load_config(f"version-{version}.yaml")).run()]


@pytest.mark.parametrize(("backend", "version"), [("torch", 1), ("torch", 2), ("mindspore", 2)])
def test_it_resumes_and_exports(on_ranks, tmp_path, backend, version):
    folder = shutil.copytree(Path(__file__).with_name("fixtures"), tmp_path / "copy")
    expected = json.loads((folder / "later_losses.json").read_text())[str(version)]
    assert on_ranks(backend, 2, resume, folder, version) == pytest.approx(expected, rel=1e-5)
    assert Checkpoint(folder / f"version-{version}" / "step-00000004").manifest.version == version
    with inside(folder):
        command("export", f"version-{version}", "adapter")
        command("export", f"version-{version}", "merged", "--merge")
    assert_near(reference_logits(folder / "merged"), peft_logits(folder / "adapter"))
