"""Tests of these tests: they catch every broken platform, cover the protocol, and agree with the docs."""

import ast
import contextlib
import importlib
import inspect
import re
from pathlib import Path

import pytest

import hyper_parallel as hp
from hyper_parallel import custom_ops
from hyper_parallel.platform import NAMES
from hyper_parallel.platform.api.contracts import CONTRACTS
from tests.harness.pool import ROOT, RankFailure
from tests.native import EQUIVALENT_MUTANTS

from .broken import BREAKAGES
from .members import MEMBERS, ROLES
from .mutants import EQUIVALENT
from .mutations import IDLE, ONLY_WAITS, WRONG, all_mutants
from .table import PAGE, current_page

SUITE = [path for path in sorted(Path(__file__).parent.glob("*.py")) if path != Path(__file__)]


def applies(name):
    return BREAKAGES[name].where(hp.get_platform())


def run_broken(name):
    platform, breakage = hp.get_platform(), BREAKAGES[name]
    custom_ops.unload()  # as for any test of a contract
    breakage.apply(platform)
    arguments = {"platform": platform, "device": "cpu", **breakage.arguments}
    breakage.caught_by(**{key: arguments[key] for key in inspect.signature(breakage.caught_by).parameters})


@pytest.mark.parametrize("name", BREAKAGES)
def test_a_broken_platform_fails_on_its_own_contract(pool, backend, name):
    breakage = BREAKAGES[name]
    assert breakage.contract in breakage.caught_by.contracts
    ranks = pool.fresh(backend, breakage.size, breakage.link)
    with contextlib.closing(ranks):
        if not all(ranks.run(applies, name)):
            assert ranks.run(run_broken, name) == [None] * breakage.size  # on this framework it is no mistake
            return
        with pytest.raises(RankFailure) as failure:
            ranks.run(run_broken, name)
    last_error = str(failure.value).rpartition("Traceback (most recent call last):")[2]
    assert re.findall(r"^\S+\.Violation: \[(\S+)\]", last_error, re.MULTILINE) == [breakage.contract], failure.value


def test_every_contract_has_a_broken_platform():
    assert {breakage.contract for breakage in BREAKAGES.values()} == set(CONTRACTS)


def test_the_source_cites_only_real_contracts():
    # An id in brackets, but not an index such as `sizes[layout.dim]` or a list such as `[layout.box]`.
    citation = re.compile(r"(?<![\w\])])\[((?:layout|autograd|leaf|ops|state|isolation)\.[\w-]+)\]")
    cited = set()
    for path in ROOT.glob("hyper_parallel/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
                cited.update(citation.findall(str(node.value.value)))
    assert len(cited) > 10 and cited <= set(CONTRACTS)


def test_every_member_of_the_protocol_is_declared_by_a_test():
    files = [importlib.import_module(f"{__package__}.{path.stem}") for path in SUITE if path.stem.startswith("test_")]
    tests = [test for file in files for name, test in vars(file).items() if name.startswith("test_")]
    assert len(ROLES) == 8
    assert sorted(set(MEMBERS).difference(*[getattr(test, "members", ()) for test in tests])) == []


def test_the_mutant_tables_name_only_what_exists():
    assert {*IDLE, *WRONG, *ONLY_WAITS} <= set(MEMBERS) == {mutant.member for mutant in all_mutants()}
    assert set(EQUIVALENT).union(*EQUIVALENT_MUTANTS.values()) <= set(map(str, all_mutants()))


def test_the_suite_names_no_backend_and_excuses_no_test():
    banned = re.compile(rf"\b({'|'.join(NAMES)}|xfail|skip|skipif|importorskip)\b", re.IGNORECASE)
    assert [path.name for path in SUITE if banned.search(path.read_text())] == []


@pytest.mark.parametrize("backend", NAMES)
def test_a_missing_backend_fails_the_run(backend, monkeypatch):
    plugin = importlib.import_module("tests.harness.plugin")
    session = type("Session", (), {"config": type("Config", (), {"getoption": lambda self, name: [backend]})()})
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(pytest.exit.Exception, match=f"{backend} backend is not installed") as stop:
        plugin.pytest_sessionstart(session)
    assert stop.value.returncode == 1


def test_the_docs_table_is_current():
    assert PAGE.read_text() == current_page(), "run: python -m tests.contract.table"
