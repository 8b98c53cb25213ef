"""Each example checks its own losses against one process."""

import contextlib
import shutil

from tests.harness.pool import ROOT
from tests.test_docs import run_script


def test_the_example_trains_as_one_process_does(pool, backend, tmp_path):
    shutil.copy(ROOT / "examples" / f"tensor_parallel_{backend}.py", tmp_path / "example.py")
    with contextlib.closing(pool.fresh(backend, 4)) as ranks:
        ranks.run(run_script, tmp_path / "example.py")
