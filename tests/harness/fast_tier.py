"""The rule behind `--fast`, by which a new test joins the tier unasked.

It has every test that needs no ranks, and one case for each backend of every test that runs on pooled ranks. It leaves
out what costs seconds to start, and tests marked `slow`.
"""

import functools
import inspect

from tests.harness.links import SIMULATED

MOST_RANKS = 4
# A test that names one of these, itself or through a helper or fixture of ours, starts processes or loads much code.
COSTLY = {"subprocess", "fresh", "spawn", "transformers", "peft", "compile", "_dynamo"}


def choose(items):
    chosen, pooled = set(), {}
    for item in filter(_is_cheap, items):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if not (item.get_closest_marker("ranks") or "pool" in item.fixturenames):
            chosen.add(item)
        else:
            # The contracts hold for a group of one too, which takes another path.
            alone = params.get("size") == 1 and item.path.parent.name == "contract"
            pooled.setdefault((item.function, params.get("backend"), alone), []).append((_cost(params), item))
    return chosen | {min(cases, key=lambda case: case[0])[1] for cases in pooled.values()}


def _cost(params):
    """The smallest group above one. Over shared memory FSDP gathers nothing, so the stand-in shows more.

    A simulated device takes longer to start, so it serves only the tests that run nowhere else.
    """
    size, link = params.get("size", 2), params.get("link")
    return link in SIMULATED, size == 1, size, link != "stand-in"


def _is_cheap(item):
    marker = item.get_closest_marker("ranks")
    if marker and (marker.kwargs.get("fresh") or not marker.kwargs.get("joined", True)):
        return False
    if item.get_closest_marker("slow") or (marker and item.callspec.params["size"] > MOST_RANKS):
        return False
    fixtures = [each[-1].func for each in item._fixtureinfo.name2fixturedefs.values()]
    return not any(COSTLY & _names_reached(function) for function in (item.function, *fixtures))


@functools.cache
def _names_reached(start):
    names, seen, stack = set(), set(), [start]
    while stack:
        each = inspect.unwrap(stack.pop())
        if each in seen or not each.__module__.startswith("tests.") or each.__module__.startswith("tests.harness."):
            continue
        seen.add(each)
        if inspect.isclass(each):
            stack += filter(inspect.isfunction, vars(each).values())
        else:
            names |= (own := _names_in(each.__code__))
            stack += [
                found for found in map(each.__globals__.get, own) if inspect.isfunction(found) or inspect.isclass(found)
            ]
    return names


def _names_in(code):
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))
