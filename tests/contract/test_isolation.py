"""What a process loads. The shared ranks have imported too much to tell, so each starts a new interpreter."""

import json
import os
import subprocess
import sys

import pytest

from tests.native import other_frameworks

from .support import require, verifies

OPTIONAL = ("transformers", "tokenizers", "huggingface_hub", "safetensors", "peft", "tensorflow", "matplotlib")

# Attempts count too, so that the answer does not depend on what is installed.
SCRIPT = """
import importlib, json, sys
tried, report = set(), {}
sys.addaudithook(lambda event, args: event == "import" and tried.add(args[0]))
loaded = lambda: {name.partition(".")[0] for name in (*tried, *sys.modules)}
import hyper_parallel as hp
report["package"] = sorted(loaded())
importlib.import_module(sys.argv[1])
by_framework = loaded()
# the backend is made here
platform = hp.get_platform(sys.argv[1])
platform.differentiable_all_reduce(platform.memory.zeros((2,), "float32", "cpu"), None)
report["backend"] = sorted(loaded() - by_framework)
print(json.dumps(report))
"""


@verifies("isolation.imports")
@pytest.mark.ranks(2, links=("default",))
def test_nothing_is_loaded_that_was_not_asked_for(platform):
    job = {"TORCHELASTIC_RUN_ID": os.environ["TORCHELASTIC_RUN_ID"] + " isolation"}
    command = [sys.executable, "-c", SCRIPT, platform.name]
    child = subprocess.run(command, env={**os.environ, **job}, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    report, unwanted = json.loads(child.stdout.splitlines()[-1]), {*OPTIONAL, *other_frameworks(platform)}
    for stage, names in (("package", {*unwanted, platform.name}), ("backend", unwanted)):
        found = names.intersection(report[stage])
        require(not found, "isolation.imports", f"the {stage} loads {sorted(found)}")
