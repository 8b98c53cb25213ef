"""Runs benchmarks and prints their tables. Use an idle machine."""

import argparse
import importlib
import re
from pathlib import Path

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "performance.md"


def main() -> None:
    known = sorted(path.stem for path in FOLDER.glob("[a-z]*.py") if "\ndef run(seconds" in path.read_text())
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"{', '.join(known)} (default: all)")
    parser.add_argument("--seconds", type=float, default=20, help="how long each comparison measures for")
    parser.add_argument("--write", action="store_true", help="put the tables into docs/performance.md")
    args = parser.parse_args()
    if unknown := set(args.names) - set(known):
        parser.error(f"there is no benchmark {min(unknown)!r}; choose from {', '.join(known)}")
    for name in args.names or known:
        module = importlib.import_module(f"benchmarks.{name}")
        tables = module.run(args.seconds)
        text = "\n".join(table.markdown() for table in tables)
        print(text, flush=True)
        if args.write:
            write_section(name, text)
            if hasattr(module, "draw"):
                module.draw(tables, PAGE.parent / "images")


def write_section(name: str, text: str, path: Path = PAGE) -> None:
    start, end = f"<!-- benchmark: {name} -->", "<!-- end -->"
    page, section = path.read_text(), f"{start}\n{text}{end}"
    changed, count = re.subn(f"{start}.*?{end}", lambda _: section, page, flags=re.DOTALL)
    path.write_text(changed if count else f"{page}\n{section}\n")


if __name__ == "__main__":
    main()
