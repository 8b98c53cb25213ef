"""Breaks each member of the Platform in turn, and requires this suite to fail: python -m tests.contract.mutants

python -m tests.contract.mutants --backend=NAME guards. ops.cat     # only the members that start so
"""

import argparse
import contextlib
import os
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

from hyper_parallel.platform import NAMES
from tests.harness.pool import Pool, RankFailure
from tests.harness.rank import run_test
from tests.native import EQUIVALENT_MUTANTS

from .mutations import FaultyMutant, all_mutants, install

SECONDS_FOR_A_TEST = 60
# These start processes of their own, which a mutation does not reach.
LEFT_OUT = ("test_the_suite.py", "test_isolation.py")

# Mutants that nothing can tell from the real member, on any backend. Those of one backend are in tests/native.py.
EQUIVALENT = {
    "ops.has_grouped_kernel idle": "a CPU has none",
    "memory.pinned idle": "without an accelerator it returns its argument",
    "device.upload idle": "without an accelerator it returns its argument",
    "device.name idle": "only a GPU has a name other than its type",
    "device.synchronize idle": "the ranks' CPU ops have finished when they return",
    "OffloadedTensor.prefetch idle": "a CPU has no second stream, and reload copies whatever is missing",
    **dict.fromkeys(
        ("device.use_stream idle", "device.use_stream wrong", "Stream.wait_event idle", "Event.synchronize idle"),
        "a CPU has one stream, whose work has finished when it returns",
    ),
    "Group.barrier idle solo": "one rank has nobody to wait for",
    "Group.note idle solo": "one rank cannot diverge",
    "Group.note wrong solo": "one rank cannot diverge",
    "Group.exchange wrong solo": "one rank has no peer, so there is never a result",
    "Group.share idle solo": "it answers None here",
    "Group.share idle stand-in": "it answers None here",
}


class Case(NamedTuple):
    """One collected test, with its parameters."""

    item: pytest.Item
    size: int
    link: str

    @property
    def link_kind(self):
        return "solo" if self.size == 1 else "stand-in" if self.link == "stand-in" else "host"

    @property
    def breaks_its_ranks(self):
        return self.item.get_closest_marker("ranks").kwargs.get("fresh", False)

    def declares(self, member):
        """A test that is parametrized by `name` declares one member in each case."""
        name, params = member.partition(".")[2], self.item.callspec.params
        return member in getattr(self.item.function, "members", ()) and params.get("name", name) == name

    def run(self, ranks):
        names, params = self.item._fixtureinfo.argnames, self.item.callspec.params
        with tempfile.TemporaryDirectory() as folder:
            kwargs = {name: value for name, value in {**params, "tmp_path": Path(folder)}.items() if name in names}
            on_rank = [name for name in names if name not in kwargs]
            ranks.run(run_test, self.item.module.__name__, self.item.originalname, kwargs, on_rank)


class Collector:
    """Keeps the cases that a mutant can meet. Each of them must pass unmutated."""

    def __init__(self):
        self.cases = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        # A member is the same code at any size, and over either host transport.
        items[:] = [
            item for item in items if item.callspec.params["size"] < 3 and item.callspec.params["link"] != "gloo"
        ]
        for item in items:
            params = item.callspec.params
            self.cases.setdefault(params["backend"], []).append(Case(item, params["size"], params["link"]))


def plan(mutant, cases):
    """The cases that declare the member, cheapest first, and then the others that run on the same ranks as those."""
    cases = [case for case in cases if mutant.link in ("", case.link_kind)]
    own = [case for case in cases if case.declares(mutant.member)]
    own.sort(key=lambda case: (case.size, case.link))
    shared = {(case.size, case.link) for case in own if mutant.way != "control"}
    return own, [case for case in cases if (case.size, case.link) in shared and case not in own]


def verdict(pool, backend, mutant, cases):
    """What became of a mutant, and the evidence."""
    own, others = plan(mutant, cases)
    with contextlib.ExitStack() as stack:
        started = {}
        for case in [*own, *others]:
            key = case.size, case.link, case.breaks_its_ranks and case.item.name
            if key not in started:
                started[key] = pool.fresh(backend, case.size, case.link, HYPER_PARALLEL_TIMEOUT="20")
                stack.callback(started[key].close)
                try:
                    started[key].run(install, mutant)
                except RankFailure as failure:
                    return "faulty", str(failure)
            alarm = threading.Timer(SECONDS_FOR_A_TEST, started[key].close)
            alarm.start()
            try:
                case.run(started[key])
            except (RankFailure, OSError) as failure:
                # Only a traceback from the test counts: not a rank that died or hung, nor an error of the mutation.
                if not str(failure).startswith("on rank") or FaultyMutant.__name__ in str(failure):
                    return "faulty", f"{case.item.name}: {failure}"
                return "killed" if case in own else "undeclared", f"{case.item.name}: {error_of(failure)}"
            finally:
                alarm.cancel()
    return "survived", f"{len(own) + len(others)} cases passed"


def error_of(failure):
    last = str(failure).rpartition("Traceback (most recent call last):\n")[2]
    return next((line for line in last.splitlines() if not line.startswith(" ")), "")[:200]


def judge(backend, mutants, cases, verbose):
    listed, counts = {**EQUIVALENT, **EQUIVALENT_MUTANTS[backend]}, Counter()
    with contextlib.closing(Pool()) as pool:
        for mutant in mutants:
            outcome, evidence = verdict(pool, backend, mutant, cases)
            if mutant.way == "control":
                if outcome == "survived":
                    continue
                outcome = "failed as a control"
            elif str(mutant) in listed and outcome == "survived":
                outcome, evidence = "equivalent", listed[str(mutant)]
            elif str(mutant) in listed and outcome != "faulty":
                outcome = "listed as equivalent but killed"
            counts[outcome] += 1
            if verbose or outcome != "killed":
                print(f"{backend}: {mutant}: {outcome}: {evidence}", flush=True)
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prefixes", nargs="*", default=[""])
    parser.add_argument("--backend", action="append", choices=NAMES)
    parser.add_argument("--verbose", action="store_true", help="name the test that kills each mutant")
    options, start = parser.parse_args(), time.monotonic()
    os.environ["HYPER_PARALLEL_CUSTOM_OPS"] = "off"  # a kernel would hide the member that it replaces
    backends, collector, folder = options.backend or NAMES, Collector(), Path(__file__).parent
    mutants = [mutant for mutant in all_mutants() if mutant.member.startswith(tuple(options.prefixes))]
    if not mutants:
        parser.error(f"no member starts with any of {options.prefixes}")
    arguments = [*[f"--ignore={folder / name}" for name in LEFT_OUT], *[f"--backend={name}" for name in backends]]
    if pytest.main([str(folder), "-qx", "--no-simulator", "--no-simulator", *arguments], plugins=[collector]):
        return "The suite must pass before anything is broken."
    with ThreadPoolExecutor() as threads:
        results = list(threads.map(lambda name: judge(name, mutants, collector.cases[name], options.verbose), backends))
    print(f"\n{len({mutant.member for mutant in mutants})} members, in {time.monotonic() - start:.0f} s")
    for backend, counts in zip(backends, results):
        outcomes = ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common())
        print(f"{backend}: {sum(mutant.way != 'control' for mutant in mutants)} mutants: {outcomes}")
    return int(any(counts.keys() - {"killed", "equivalent"} for counts in results))


if __name__ == "__main__":
    sys.exit(main())
