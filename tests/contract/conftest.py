from pathlib import Path

import pytest


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Run all the tests for one set of ranks together: there are more sets here than the harness keeps alive."""
    places = [place for place, item in enumerate(items) if Path(__file__).parent in item.path.parents]
    for place, item in zip(places, sorted((items[place] for place in places), key=_ranks_of)):
        items[place] = item


def _ranks_of(item):
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return [str(params.get(name)) for name in ("backend", "link", "size")]
