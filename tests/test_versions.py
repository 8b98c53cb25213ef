"""The declared bounds, and what a library that is too old is told. `make test-versions` installs the real ones."""

import re
import sys
import types
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

import hyper_parallel as hp
from hyper_parallel import models, versions
from hyper_parallel.cli import _checkup
from hyper_parallel.data.hub import Repository
from hyper_parallel.errors import CheckpointMismatchError, UsageError

ROOT = Path(__file__).parent.parent


def pretend(patch, **found):
    for name, version in found.items():
        patch.setitem(sys.modules, name, types.SimpleNamespace(__version__=version))


@pytest.fixture
def declared(tmp_path, monkeypatch):
    lines = ["rich>=13", 'wandb<9,>=0.32; extra == "wandb"', 'torch>=2.9; extra == "torch"', 'peft>=9; extra == "dev"']
    (folder := tmp_path / "hyper_parallel-1.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: hyper-parallel\n" + "".join(f"Requires-Dist: {x}\n" for x in lines))
    monkeypatch.syspath_prepend(tmp_path)


def test_every_requirement_has_a_lower_bound_that_the_pinned_version_meets():
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pinned = re.findall(r"^(\S+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    pins = {canonicalize_name(name): version for name, version in pinned}
    every = [
        Requirement(x) for lines in (project["dependencies"], *project["optional-dependencies"].values()) for x in lines
    ]
    assert {each.name for each in every if any(c.operator in (">=", "==") for c in each.specifier)} == {
        each.name for each in every
    }
    for each in [*every, *(Requirement(f"{need.package}>={need.version}") for need in versions.NEEDS)]:
        assert each.name == "torch_npu" or pins[canonicalize_name(each.name)] in each.specifier, each


def test_versions_are_ordered_by_their_numbers(monkeypatch):
    releases = ["0.9", "0.34.0", "2.8", "2.8.0", "2.8.1", "2.10.0", "4.57.1", "5", "5.2.0", "5.18"]
    for found in releases:
        for suffix in ("", "+cpu", ".dev0", "rc1", ".post3"):
            pretend(monkeypatch, library=found + suffix)
            for bound in releases:
                assert versions.is_before("library", bound) == (Version(found) < Version(bound)), (found, suffix, bound)
    assert not versions.is_before("no-such-library", "1")


def test_doctor_warns_of_each_bound_and_feature(declared, monkeypatch):
    pretend(monkeypatch, rich="12.6", wandb="0.32", torch="2.8", peft="1", transformers="4.57.1", huggingface_hub="2.8")
    found = list(_checkup._old_libraries())
    assert [each.fix for each in found] == [
        "pip install 'rich>=13'",
        *(f"pip install 'transformers>=5.{n}'" for n in (18, 18, 27)),
    ]
    assert found[1].detail.endswith("needs transformers 5.18 or later, and this is 4.57.1")


def test_a_failure_is_blamed_only_on_a_version_below_its_bound(declared, monkeypatch):
    for version, kind, words in ("0.19.0", UsageError, "no x. .*needs wandb 0.32"), ("0.32.0", AttributeError, "no x$"):
        pretend(monkeypatch, wandb=version)
        with pytest.raises(kind, match=words), versions.blaming("wandb"):
            raise AttributeError("no x")


def test_a_data_set_from_the_hub_names_the_version(monkeypatch):
    pretend(monkeypatch, huggingface_hub="0.34.0")
    with pytest.raises(
        UsageError, match=r"No such path\. A data set .* huggingface_hub 2\.8 or later, and this is 0\.34"
    ):
        Repository("us/chats", None, "No such path.")


@pytest.mark.ranks(2, backends=("torch",))
def test_transformers_4_trains_whole_models_and_names_the_version_for_the_rest(device, tmp_path):
    import torch
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    plain, ids = transformers.LlamaForCausalLM(config), torch.arange(12).view(2, 6)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["transformers"], "__version__", "4.57.1")
        for axis, fused in ("tp", False), ("cp", False), ("ep", False), ("pp", False), ("dp", True):
            with pytest.raises(UsageError, match=r"needs transformers 5\.18 or later, and this is 4\.57\.1"):
                hp.parallelize(plain, hp.init_device_mesh(device, (2,), mesh_dim_names=(axis,)), fused_loss=fused)

        initialize = transformers.PreTrainedModel._init_weights

        def without_buffers(self, module):
            if not list(module.buffers(recurse=False)):
                initialize(self, module)

        patch.setattr(transformers.PreTrainedModel, "_init_weights", without_buffers)
        with torch.device("meta"):
            model = transformers.LlamaForCausalLM(config)
        hp.materialize(hp.parallelize(model))
        torch.testing.assert_close(dict(model.named_buffers()), dict(plain.named_buffers()))
        assert not model.model.rotary_emb.original_inv_freq.is_meta and model(ids, labels=ids).loss.isfinite()

        models.save_pretrained(hp.fully_shard(plain.model), tmp_path / "headless")
        with pytest.raises(CheckpointMismatchError, match=r"(?s)lm_head.*pip install 'transformers>=5\.18'"):
            models.load_pretrained(model, tmp_path / "headless")


@pytest.mark.ranks(2, backends=("torch",))
@pytest.mark.parametrize("axis", ["cp", "pp"])
def test_recompute_under_cp_or_pp_names_the_version(device, axis):
    import torch
    import transformers

    from tests.families.tiny import model_of

    whole = model_of("llama").train()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UsageError, match=r"needs transformers 5\.(18|27) or"):
        patch.setattr(sys.modules["transformers"], "__version__", min(transformers.__version__, "5.20.2", key=Version))
        model = hp.parallelize(whole, hp.init_device_mesh(device, (2,), mesh_dim_names=(axis,)), recompute=True)
        model(torch.arange(12).view(2, 6))
