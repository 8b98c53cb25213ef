"""Runs the tests or the benchmarks for one accelerator with this Python as it is, and writes a Markdown report.

It installs nothing, downloads nothing, and ends within ten minutes. Run it from the checkout.
"""

import argparse
import contextlib
import datetime
import importlib.metadata
import importlib.util
import os
import platform
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[1]
SECONDS, RESERVED = 540, 150  # in all, and for each suite that is still to come
NEEDED = {name: name for name in ("torch", "numpy", "ml_dtypes", "pydantic", "rich", "typing_extensions")}
NEEDED["yaml"] = "pyyaml"
# The title, and pytest's arguments.
SUITES = {
    "One device: the library on one rank, and layouts and `verify` on ranks that share it": [
        "tests/devices/test_one_device.py"
    ],
    "The contracts, on one rank and on ranks that share the device": ["tests/contract", "--fast"],
}
BENCHMARKS = ("sharding", "attention", "experts")


def describe(device, needed):
    """The report's first table. Exits if the run cannot start."""
    if missing := [package for module, package in needed.items() if importlib.util.find_spec(module) is None]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, or name another Python with PYTHON=.")
    import torch

    if torch.__version__ < (2, 9):
        sys.exit(f"This needs torch 2.9 or later, and {sys.executable} has {torch.__version__}.")
    if not (hasattr(torch, device) and getattr(torch, device).is_available()):
        sys.exit(
            f"torch {torch.__version__} finds no '{device}' device here. This needs one GPU, or an NPU with "
            "DEVICE=npu. `make test` runs the device code on a simulated one."
        )
    commit = subprocess.run("git describe --always --dirty", shell=True, cwd=ROOT, capture_output=True, text=True)
    facts = {
        "Device": getattr(torch, device).get_device_name(0),
        "Python": platform.python_version(),
        "torch": torch.__version__,
        "numpy": importlib.metadata.version("numpy"),
        "Commit": commit.stdout.strip() or "unknown",
        "Date": datetime.date.today().isoformat(),
    }
    if device == "cuda" and torch.version.cuda:
        facts["CUDA, NCCL"] = f"{torch.version.cuda}, {'.'.join(map(str, torch.cuda.nccl.version()))}"
    return facts


def run(arguments, deadline, **options):
    """The exit status of this Python, or None if time ran out. It may use only the first device, on any rank."""
    first = {
        name: os.environ.get(name, "0").split(",")[0] for name in ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
    }
    environment = {**os.environ, **first, "HYPER_PARALLEL_PLATFORM": "torch", "HYPER_PARALLEL_SHARE_DEVICES": "1"}
    process = subprocess.Popen(
        [sys.executable, *arguments], cwd=ROOT, env=environment, start_new_session=True, **options
    )
    try:
        return process.wait(max(0, deadline - time.monotonic()))
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGINT)  # pytest then still writes what it has
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


def test(device, deadline, folder):
    lines, failures, passed = ["| What ran | Passed | Failed | Skipped | Seconds |", "|---|---|---|---|---|"], [], True
    for number, (title, arguments) in enumerate(SUITES.items()):
        results, start = folder / f"{number}.xml", time.monotonic()
        options = ["-q", "--backend=torch", f"--device={device}", f"--junitxml={results}", "-p", "no:cacheprovider"]
        status = run(["-m", "pytest", *arguments, *options], deadline - RESERVED * (len(SUITES) - 1 - number))
        cases = (
            [case for case in ElementTree.parse(results).iter("testcase") if case.get("name")]
            if results.exists()
            else []
        )
        failed = [(case, each) for case in cases for each in case if each.tag in ("failure", "error")]
        skipped = sum(case.find("skipped") is not None for case in cases)
        counts = len(cases) - len(failed) - skipped, len(failed), skipped, round(time.monotonic() - start)
        lines.append(f"| {title}{_ending(status, bool(failed))} | {' | '.join(map(str, counts))} |")
        failures += [f"- `{case.get('name')}`: {_error_line(each.text or '')}" for case, each in failed]
        passed &= status == 0
    return passed, "\n".join([*lines, *(["", "### Failures", "", *failures] if failures else [])]) + "\n"


def bench(device, deadline, folder, small):
    sections, passed = [], True
    for part in BENCHMARKS:
        with (folder / part).open("w") as output:
            arguments = ["-m", "benchmarks.accelerator", part, f"--device={device}", *["--small"] * small]
            status = run(arguments, deadline, stdout=output)
        table = "".join((folder / part).read_text().partition("### ")[1:])  # the libraries print before it
        sections.append(table if status == 0 else f"### {part}{_ending(status, False)}\n\n")
        passed &= status == 0
    return passed, "".join(sections)


def _ending(status, is_explained):
    if status is None:
        return " (**ran out of time**)"
    return f" (**exit status {status}**)" if status and not is_explained else ""


def _error_line(traceback):
    errors = re.findall(r"^(?:E +)?([\w.]*(?:Error|Exception|Violation|Failure)\b.*)", traceback, re.MULTILINE)
    return errors[-1][:200] if errors else "see the output"


def main():
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("test", "bench"))
    parser.add_argument("--device", choices=("cuda", "npu"), default="cuda")
    parser.add_argument("--reports", type=Path, default=ROOT / "build", help="the folder for the report")
    args = parser.parse_args()
    facts = describe(args.device, NEEDED | ({"pytest": "pytest"} if args.what == "test" else {}))
    is_simulated = facts["Device"].startswith("simulated")
    args.reports.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        place = args.device, deadline, Path(folder)
        passed, body = test(*place) if args.what == "test" else bench(*place, small=is_simulated)
    table = "\n".join(["| | |", "|---|---|", *(f"| {name} | {value} |" for name, value in facts.items())])
    warning = (
        "**The device is simulated: this shows that the code runs, and its times mean nothing.**\n\n" * is_simulated
    )
    text = f"## `make {args.what}-gpu`: {'passed' if passed else 'FAILED'}\n\n{warning}{table}\n\n{body}"
    report = args.reports / f"{args.what}-gpu.md"
    report.write_text(text)
    print(f"\n{text}\nThis report is {report}.")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
