"""Every Python example in the docs runs. A comment above it says where: `<!-- run: torch,mindspore 2 -->`.

Each runs twice: on CPUs, and where an accelerator is visible, which changes the defaults.
"""

import os
import re
import runpy

import pytest

from hyper_parallel.runtime.launcher import _free_port
from tests import simulator
from tests.harness.pool import ROOT
from tests.harness.rank import simulate

BLOCK = re.compile(r"(?:<!-- run: ([a-z,]+) (\d+) -->\n)?```python\n(.*?)```", re.DOTALL)
DEVICES = {"torch": "simulated-cuda", "mindspore": "simulated"}


def examples():
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]:
        for number, (backends, size, code) in enumerate(BLOCK.findall(page.read_text())):
            assert backends, f"example {number} of {page.name} has no `<!-- run: BACKENDS RANKS -->` above it"
            for backend in backends.split(","):
                for link in ("default", DEVICES[backend]):
                    yield pytest.param(backend, int(size), link, code, id=f"{page.stem}-{number}-{backend}-{link}")


def run_script(path):
    os.chdir(path.parent)
    runpy.run_path(str(path), run_name="__main__")
    simulator.finish()


@pytest.mark.parametrize(("backend", "ranks", "link", "code"), list(examples()))
def test_example_runs(pool, tmp_path, backend, ranks, link, code):
    script = tmp_path / "example.py"
    script.write_text(code)
    processes = pool.fresh(backend, ranks, MASTER_PORT=str(_free_port()))  # accelerate listens on it
    try:
        if link != "default":
            processes.run(simulate, link)
        processes.run(run_script, script)
    finally:
        processes.close()


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings], (
                anchor
            )
