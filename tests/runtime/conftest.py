import pytest

from tests.runtime.hosts import Hosts


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path) as hosts:
        yield hosts.build()
