import pytest

from tests.trainer.runs import train_plainly


@pytest.fixture
def on_all_ranks(pool, pytestconfig):
    def run(backend, size, function, *args):
        return pool.shared(backend, size, pytestconfig.getoption("link")).run(function, *args)

    return run


@pytest.fixture
def on_ranks(on_all_ranks):
    """Rank 0's result."""
    return lambda *args: on_all_ranks(*args)[0]


@pytest.fixture
def first_backend(pytestconfig):
    return (pytestconfig.getoption("backend") or ["torch"])[0]


@pytest.fixture
def plainly(on_ranks, first_backend):
    """One unsharded process, on one backend for all tests: so the backends are compared with each other too."""
    return lambda config: on_ranks(first_backend, 1, train_plainly, config)
