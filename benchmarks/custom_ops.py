"""The demo's step on both backends, with the C kernels and without. It compiles a library of its own."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

from benchmarks.harness import Contender, Table, compare, verdict
from tests.harness.pool import ROOT

PORTABLE = {"HYPER_PARALLEL_CUSTOM_OPS": "off"}


@functools.cache
def kernels() -> dict[str, str]:
    """The environment of ranks that use them, whether or not they are installed."""
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    subprocess.run(["bash", ROOT / "csrc" / "compile.sh", f"{folder}/kernels.so"], check=True)
    return {"HYPER_PARALLEL_CUSTOM_OPS": "on", "HYPER_PARALLEL_CUSTOM_OPS_LIBRARY": f"{folder}/kernels.so"}


def build(backend: str, *settings: str) -> Callable[[], Any]:
    from hyper_parallel.trainer import Trainer, load_config

    flags = [f"--{setting}" for setting in (f"train.backend={backend}", "train.max_steps=100000", *settings)]
    trainer = Trainer(load_config("demo", flags), resume=False)
    return lambda: trainer.step()["loss"]


def run(seconds: float) -> list[Table]:
    kinds = {"portable": PORTABLE, "C kernels": kernels()}
    contenders = {
        f"{backend}, {kind}": Contender(build, (backend,), backend, env=env)
        for backend in ("mindspore", "torch")
        for kind, env in kinds.items()
    }
    results, rows = compare(contenders, seconds), []
    fastest_torch = results["torch, C kernels"]
    for name, result in results.items():
        assert result.loss and fastest_torch.loss and abs(result.loss - fastest_torch.loss) < 1e-3 * result.loss
        gain = result.speed_over(results[f"{contenders[name].backend}, portable"])
        ratios = fastest_torch.speed_over(result), result.processor_ms / fastest_torch.processor_ms
        judged = [verdict(gain, at_least=1.3), *(verdict(ratio, at_most=2.5) for ratio in ratios)]
        rows.append(
            [name, result.ms, result.processor_ms, *(judged if name == "mindspore, C kernels" else (gain, *ratios))]
        )
    header = [
        "Backend and ops",
        "Step, ms",
        "Processor, ms",
        "Speed over portable",
        "Time over torch's",
        "Processor time over torch's",
    ]
    caption = (
        "A whole step of the `demo` config on two ranks. Processor time counts all threads of both ranks. The last two "
        "columns compare with torch with the C kernels. The losses agree."
    )
    return [Table("Custom ops", header, rows, caption)]
