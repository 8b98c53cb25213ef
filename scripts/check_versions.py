"""Installs the oldest or the newest versions that pyproject.toml allows, and runs a selection of the tests on them.

Arguments that are not listed here go to pytest.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from hyper_parallel.versions import NEEDS

ROOT = Path(__file__).resolve().parent.parent
# The frameworks are apart because MindSpore holds Python, numpy and protobuf to a narrower range.
EXTRAS = {"torch": ["torch", "hf", "lora", "tensorboard", "wandb"], "mindspore": ["mindspore"]}
# "middle" is the oldest that also has the first of the later versions that each library needs for some feature.
RESOLUTIONS = {"oldest": "lowest-direct", "middle": "lowest-direct", "newest": "highest"}

# Of these, the fast tier: torch, numpy, ml_dtypes, pydantic, PyYAML and zlib-ng.
FAST = """
contract checkpoint/test_fixture.py fsdp/test_deferred.py fsdp/test_optimizers.py
dtensor/test_torch_distributed.py trainer/test_config.py trainer/test_training.py::test_one_config_gives_one_run
optim/test_muon.py lora/test_layouts.py::test_bad_arguments_change_nothing
"""
# The suite runs on the same MindSpore, so these are for what lies around it.
FAST_ON_MINDSPORE = """
contract/test_memory.py contract/test_ops.py checkpoint/test_fixture.py optim/test_muon.py
trainer/test_training.py::test_one_config_gives_one_run
"""
# All their cases, on torch: its compiler, rich, and each extra.
ON_TORCH = """
tensor_parallel/test_llama.py::test_torch_compile_leaves_the_collectives_of_every_style_alone
trainer/test_compile.py::test_a_forward_that_was_set_on_a_layer_still_runs
trainer/test_command.py::test_a_terminal_gets_a_bar
data/test_formats.py
data/test_files.py::test_folders_that_datasets_saved
data/test_tokens.py::test_chats_with_tools_get_the_template_for_them
trainer/test_fine_tuning.py::test_tensorboard_gets_each_row
trainer/test_wandb.py::test_a_resumed_run_logs_on_in_the_same_run
"""
WITH_TRANSFORMERS = """
test_versions.py
huggingface/test_transformers_models.py
fsdp/test_deferred.py::test_transformers_and_peft
trainer/test_fine_tuning.py::test_lora_is_the_same_on_any_ranks_and_peft_opens_it
lora/test_stored_runs.py
lora/test_files.py::test_an_own_loop[torch-qwen2]
"""
# What hyper_parallel/versions.py refuses on the oldest stack.
WITH_LATER_VERSIONS = """
data/test_files.py::test_the_hub_gives_one_split_which_then_needs_no_network
families/test_layouts.py::test_lora
lora/test_peft_under_plans.py::test_with_a_plan_of_ones_own
families/test_layouts.py::test_two_axes_with_a_router_loss_and_recompute[torch-4-default-dp ep]
huggingface/test_any_config.py::test_fused_experts_train_and_are_exported_without_transformers
integrations/test_methods.py::test_a_merged_model_is_called_without_its_wrapper
integrations/test_methods.py::test_save_pretrained_writes_the_files_of_one_process
trainer/test_packing.py::test_transformers_models_train_on_each_chat_as_alone[torch-2-default-llama]
"""


def selection(age: str, backend: str) -> list[list[str]]:
    """The arguments of each run of pytest. The middle stack repeats nothing that is as in the oldest."""
    fast = ["--fast", *(f"tests/{path}" for path in (FAST if backend == "torch" else FAST_ON_MINDSPORE).split())]
    if backend != "torch":
        return [fast]
    whole = WITH_TRANSFORMERS + ON_TORCH * (age != "middle") + WITH_LATER_VERSIONS * (age != "oldest")
    return [[f"tests/{line}" for line in whole.splitlines() if line], *[fast] * (age != "middle")]


def requirements(backend: str) -> list[Requirement]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = (line for extra in EXTRAS[backend] for line in project["optional-dependencies"][extra])
    return list(map(Requirement, [*project["dependencies"], *extras]))


def uv(*arguments: object) -> str:
    command = [sys.executable, "-m", "uv", "--quiet", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout


def install(venv: Path, python: str, age: str, wanted: list[Requirement]) -> dict[str, str]:
    uv("venv", "--allow-existing", "--no-python-downloads", "--python", python, venv)
    afresh = "--upgrade", "--exact"  # whatever an earlier run has left
    uv("pip", "install", "--python", venv, "--resolution", RESOLUTIONS[age], "--only-binary=:all:", *afresh, *wanted)
    # torch 2.9's compiler counts on the setuptools that `python -m venv` brings before 3.12.
    uv("pip", "install", "--python", venv, "--editable=.", "pytest", "pytest-timeout", "setuptools")
    listed = json.loads(uv("pip", "list", "--python", venv, "--format=json"))
    return {canonicalize_name(package["name"]): package["version"] for package in listed}


def unreached(bounds: list[Requirement], installed: dict[str, str]) -> list[str]:
    """Another package may hold one above its bound, which would then go untested."""
    return [
        f"{bound}, but {found} is installed"
        for bound in bounds
        for clause in bound.specifier
        if clause.operator == ">="
        and (found := installed.get(canonicalize_name(bound.name)))
        and found not in Requirement(f"{bound.name}=={clause.version}.*").specifier
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("age", choices=RESOLUTIONS)
    parser.add_argument("backend", choices=EXTRAS)
    parser.add_argument("python", help="the stack's interpreter")
    parser.add_argument("folder", type=Path, help="gets the stack's environment, AGE-BACKEND")
    options, for_pytest = parser.parse_known_args()
    age, backend = options.age, options.backend
    venv = options.folder.absolute() / f"{age}-{backend}"

    wanted = requirements(backend)
    firsts = {need.package: need.version for need in sorted(NEEDS, key=lambda n: Version(n.version), reverse=True)}
    needs = [Requirement(f"{name}>={version}") for name, version in firsts.items()] if age == "middle" else []
    try:
        installed = install(venv, options.python, age, wanted + needs)
    except subprocess.CalledProcessError:
        sys.exit(f"The {age} {backend} stack could not be installed for {options.python}. uv says why, above.")
    python = venv / "bin" / "python"
    names = sorted({canonicalize_name(each.name) for each in wanted} & installed.keys())
    version = subprocess.check_output([python, "--version"], text=True).strip()
    print(f"The {age} {backend} stack:", ", ".join([version, *(f"{n} {installed[n]}" for n in names)]), flush=True)
    if untested := unreached(wanted if (age, backend) == ("oldest", "torch") else needs, installed):
        sys.exit(f"These bounds would go untested, so raise them: {'; '.join(untested)}.")

    environment = os.environ | {"PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}"}
    command = [python, "-m", "pytest", "-q", f"--backend={backend}", "--no-simulator", *for_pytest]
    runs = [subprocess.run([*command, *each], cwd=ROOT, env=environment) for each in selection(age, backend)]
    return int(any(run.returncode for run in runs))


if __name__ == "__main__":
    sys.exit(main())
