"""What the C kernels gain on the demo's step. It compiles a library of its own."""

import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Contender, Table, compare, verdict
from tests.harness.pool import ROOT


def build(backend: str) -> Callable[[], Any]:
    from hyper_parallel.trainer import Trainer, load_config

    trainer = Trainer(load_config("demo", [f"--train.backend={backend}", "--train.max_steps=100000"]), resume=False)
    return lambda: trainer.step()["loss"]


def run(seconds: float) -> list[Table]:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernels.so"
        subprocess.run(["bash", ROOT / "csrc" / "compile.sh", library], check=True)
        for backend in ("mindspore", "torch"):
            switches = [
                {"HYPER_PARALLEL_CUSTOM_OPS": switch, "HYPER_PARALLEL_CUSTOM_OPS_LIBRARY": library}
                for switch in ("off", "on")
            ]
            contenders = {str(env): Contender(build, (backend,), backend, env=env) for env in switches}
            portable, native = compare(contenders, seconds / 2).values()
            assert native.loss and portable.loss and abs(native.loss - portable.loss) < 1e-3 * portable.loss
            gain = native.speed_over(portable)
            rows.append([backend, portable.ms, native.ms, gain if backend == "torch" else verdict(gain, at_least=1.3)])
    caption = "A whole step of the `demo` config on two ranks. The losses agree."
    return [Table("Custom ops", ["Backend", "Portable ops, ms", "C kernels, ms", "Speed"], rows, caption)]
