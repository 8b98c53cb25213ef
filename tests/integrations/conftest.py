"""The tools keep their state in the process and take seconds to import, so their tests share ranks of their own."""

import pytest

from tests.integrations import common


@pytest.fixture(scope="package")
def jobs(pool):
    started = {}
    yield started
    for job in started.values():
        job.close()


@pytest.fixture
def run(pool, jobs, backend, tmp_path):
    """Calls `function(folder, *args)` on ranks that have started torch.distributed."""

    def run(function, *args, ranks=2):
        if ranks not in jobs or not jobs[ranks].alive:
            jobs[ranks] = pool.fresh(backend, ranks, **common.ENVIRONMENT, LOCAL_WORLD_SIZE=str(ranks))
            jobs[ranks].run(common.start, tmp_path / f"store{ranks}")
        return jobs[ranks].run(function, tmp_path, *args)

    return run
