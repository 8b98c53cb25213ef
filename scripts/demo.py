"""Train the demo on two ranks of each backend, show both loss curves, and check that they agree.

Other arguments, such as --train.max_steps=20, go to both runs.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from hyper_parallel.trainer.metrics import read_metrics

BACKENDS = ("torch", "mindspore")
# Training amplifies rounding, so the first steps are held to a tighter bound than the rest.
EARLY_STEPS, EARLY_TOLERANCE, TOLERANCE = 10, 1e-4, 1e-2


def train(backend, folder, overrides):
    command = [sys.executable, "-m", "hyper_parallel", "train", "demo", "--nproc=2", "--train.device=cpu", *overrides]
    start = time.perf_counter()
    if status := subprocess.call([*command, f"--train.backend={backend}", f"--train.checkpoint.output_dir={folder}"]):
        sys.exit(status)
    print(f"{backend} took {time.perf_counter() - start:.0f} s\n", flush=True)
    return read_metrics(folder)


def show_curves(first, second):
    print(f"{'step':>5} {BACKENDS[0]:>10} {BACKENDS[1]:>10}")
    highest = max(row["loss"] for row in first)
    for index in sorted({0, *range(len(first) - 1, 0, -max(1, len(first) // 10))}):
        losses = first[index]["loss"], second[index]["loss"]
        print(f"{first[index]['step']:5} {losses[0]:10.5f} {losses[1]:10.5f}  {'#' * round(40 * losses[0] / highest)}")


def draw_curves(curves, path):
    import matplotlib
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6.4, 3.2), layout="constrained").subplots()
    styles = {"color": "#f0a080", "linewidth": 4}, {"color": "#1f3f8f", "linewidth": 1.2}
    for backend, rows, style in zip(BACKENDS, curves, styles):
        axes.plot([row["step"] for row in rows], [row["loss"] for row in rows], label=backend, **style)
    axes.set(xlabel="step", ylabel="loss", title="One config, two sharded ranks, either framework")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "demo", "svg.fonttype": "none"}):  # the same curves, the same file
        axes.figure.savefig(path, format="svg", metadata={"Date": None, "Creator": None})


def verdict(first, second):
    """Whether the curves agree and fall, and a sentence that says so."""
    gaps = [abs(a["loss"] - b["loss"]) / a["loss"] for a, b in zip(first, second, strict=True)]
    early, overall = max(gaps[:EARLY_STEPS]), max(gaps)
    figures = f"they differ by {early:.1e} at most over the first {EARLY_STEPS} steps, and {overall:.1e} over all"
    if early > EARLY_TOLERANCE or overall > TOLERANCE:
        return False, f"The curves DISAGREE: {figures}."
    if first[-1]["loss"] >= first[0]["loss"]:
        return False, "The curves agree, but the loss did NOT fall."
    return True, f"The curves agree: {figures}."


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--plot", metavar="SVG", help="where to draw the curves (default: beside the runs)")
    args, overrides = parser.parse_known_args()
    Path("runs").mkdir(exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir="runs"))  # a new one, so that both runs start from step 1
    curves = [train(backend, folder / backend, overrides) for backend in BACKENDS]
    show_curves(*curves)
    passed, sentence = verdict(*curves)
    draw_curves(curves, plot := args.plot or folder / "loss_curves.svg")
    print(f"\n{sentence}\nThey are drawn in {plot}. To see what the model has learned:")
    print(f"  {Path(sys.executable).with_name('hyper-parallel')} generate {folder / BACKENDS[0]} --prompt 'The '")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
