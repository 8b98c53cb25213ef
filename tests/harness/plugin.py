"""The pytest side of the harness.

A test marked `@pytest.mark.ranks(1, 2, 3)` has its body run on that many real ranks, once for each size and backend.
Its arguments are pickled, except `platform` and `device`, which each rank fills in. The marker's options:

    backends=("torch",)            only these
    links=("gloo", "stand-in")     once over each of these, not over the one that `--link` names
    links=("simulated",)           on the simulated device, which is then `device`. links.py lists its variants
    fresh=True                     on new ranks that are ended afterwards, for tests that break them
    joined=False                   on new ranks that have not called init_process_group

The links of a marker need no accelerator, so they are left out under another `--device`, as gloo is without torch.
Any other test can take `backend` to run once for each, and `pool` to start ranks itself.
"""

import importlib.util

import pytest

from tests.harness import fast_tier, links
from tests.harness.pool import Pool, RankFailure
from tests.harness.rank import run_test, simulate

BACKENDS = ("torch", "mindspore")
_FILLED_ON_RANKS = ("platform", "device")


def pytest_addoption(parser):
    parser.addoption("--backend", action="append", choices=BACKENDS, help="default: both")
    parser.addoption("--device", default="cpu", choices=("cpu", "cuda", "npu"))
    parser.addoption("--no-simulator", action="store_true", help="leave out the tests on simulated devices")
    parser.addoption("--fast", action="store_true", help="only the tier that tests/harness/fast_tier.py chooses")
    parser.addoption("--link", default="default", help="a host transport, stand-in, simulated or simulated-cuda")


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes, backends, links, fresh, joined): run the body on real ranks")
    config.addinivalue_line("markers", "slow: takes seconds, so --fast leaves it out")


def pytest_sessionstart(session):
    for backend in session.config.getoption("backend") or BACKENDS:
        if importlib.util.find_spec(backend) is None:
            pytest.exit(f"The {backend} backend is not installed. Install it, or choose with --backend.", returncode=1)


def pytest_generate_tests(metafunc):
    marker = metafunc.definition.get_closest_marker("ranks")
    options = marker.kwargs if marker else {}
    if marker:
        metafunc.fixturenames.extend({"backend", "size", "link", "pool"} - set(metafunc.fixturenames))
    given = [name for mark in metafunc.definition.iter_markers("parametrize") for name in _names(mark.args[0])]
    if "backend" in metafunc.fixturenames and "backend" not in given:
        metafunc.parametrize("backend", options.get("backends", BACKENDS))
    if marker:
        metafunc.parametrize(("size", "link"), _cases(metafunc, marker))


def _cases(metafunc, marker):
    """Each size on each link. The contracts also run on both simulated devices, which share the sizes between them."""
    chosen, sizes = metafunc.config.getoption("link"), marker.args
    own = marker.kwargs.get("links", [chosen])
    cases = [(size, link) for size in sizes for link in own]
    is_contract = metafunc.definition.path.parent.name == "contract"
    if is_contract and chosen == "default" == own[0] and own != ("default",):
        cases += [(sizes[-1], "simulated"), *((size, "simulated-cuda") for size in sizes[:-1] or sizes)]
    return list(dict.fromkeys(cases))


def _names(argnames):
    return argnames.replace(",", " ").split() if isinstance(argnames, str) else argnames


def pytest_collection_modifyitems(config, items):
    backends = (*(config.getoption("backend") or BACKENDS), None)
    on_host = config.getoption("device") == "cpu"

    def applies(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        link = params.get("link", "default")
        can_link = link in ("default", config.getoption("link")) or on_host
        marker = item.get_closest_marker("ranks")
        first_link = marker.kwargs.get("links", [link])[0] if marker else link
        repeats = params.get("size") == 1 and link not in (first_link, *links.SIMULATED)  # one rank uses no link
        backend = params.get("backend")
        if link in links.SIMULATED and config.getoption("no_simulator"):
            return False
        return backend in backends and can_link and links.exists(link, backend) and not repeats

    kept = list(filter(applies, items))
    wanted = fast_tier.choose(kept) if config.getoption("fast") else set(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
    items[:] = sorted((item for item in kept if item in wanted), key=_pooled_ranks)


def _pooled_ranks(item):
    """Tests that can share their ranks run in a row. Those that ask the pool themselves mostly use the default link."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    is_marked = item.get_closest_marker("ranks") is not None
    size = params["size"] if is_marked and params["size"] > 4 else 0
    link = params["link"] if is_marked or params.get("link") in links.SIMULATED else "default"
    return params.get("backend", ""), link, size


def pytest_terminal_summary(terminalreporter):
    if not links.has_torch():
        terminalreporter.write_line("The tests over gloo were left out: it comes with torch, which is not installed.")
    elif not links.has_compiler():
        terminalreporter.write_line("The tests on the simulated device were left out: it needs g++.")


@pytest.fixture(scope="session")
def pool(request):
    pool = Pool(request.config.getoption("device"))
    yield pool
    pool.close()


@pytest.fixture
def platform():
    """Filled in on each rank."""


@pytest.fixture
def device(request):
    params = request.node.callspec.params if hasattr(request.node, "callspec") else {}
    return links.device_of(params.get("link"), request.config.getoption("device"))


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    marker = pyfuncitem.get_closest_marker("ranks")
    if marker is None:
        return None
    values, names = {**pyfuncitem.callspec.params, **pyfuncitem.funcargs}, pyfuncitem._fixtureinfo.argnames
    pool, device = pyfuncitem._request.getfixturevalue("pool"), pyfuncitem.config.getoption("device")
    link = values["link"] if marker.kwargs.get("joined", True) else None
    own = marker.kwargs.get("fresh") or link is None
    ranks = (pool.fresh if own else pool.shared)(values["backend"], values["size"], link, device)
    kwargs = {name: values[name] for name in names if name not in _FILLED_ON_RANKS}
    wanted = [name for name in names if name in _FILLED_ON_RANKS]
    try:
        if link is None and values["link"] in links.SIMULATED:
            ranks.run(simulate, values["link"])
        ranks.run(run_test, pyfuncitem.module.__name__, pyfuncitem.originalname, kwargs, wanted)
    except RankFailure as failure:
        raise pytest.fail.Exception(str(failure), pytrace=False) from None
    finally:
        if own:
            ranks.close()
    return True
