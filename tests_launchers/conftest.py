"""Real launchers on two hosts. These take minutes, and Slurm needs root: `make test-launchers`."""

import os

import pytest

from tests.runtime.hosts import Hosts


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path, as_root=os.geteuid() == 0) as hosts:
        yield hosts.build()
