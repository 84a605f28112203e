"""Time cupydecode beside its peers on a GPU. Needs torch, CuPy and, for --out, matplotlib."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
import time
import traceback
from pathlib import Path

import torch

from .inputs import VOCAB
from .measure import summary
from .report import cell_text, markdown
from .results import Table
from .sections import SECTIONS
from .timing import shared_stream


def main() -> int:
    options = _parse()
    tables: dict[str, Table] = {}
    with shared_stream():
        for name in options.sections or SECTIONS:
            tables[name] = _run(name, options.peers)
            if options.out:
                _save(tables, options.out, plot=name == "main")
    print(markdown(_setup(), tables.values()))
    return int(any(table.failed for table in tables.values()))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="only cupydecode and the yardsticks"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write results.md, .png and .json (every route)"
    )
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of torch")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    return options


def _run(name: str, peers: bool) -> Table:
    table, start = SECTIONS[name].table(), time.perf_counter()
    try:
        torch.manual_seed(0)
        for cell in SECTIONS[name].cells(peers):
            table.cells.append(cell)
            text = cell.ours.error or cell_text(cell, table.as_speedup)
            elapsed = time.perf_counter() - start
            print(f"[{name} {elapsed:.1f} s] {cell.row}, {cell.column}: {text}", file=sys.stderr)
    except Exception as error:  # keep the cells so far, and try the other sections
        traceback.print_exc()
        table.error = summary(error)
    return table


def _setup() -> str:
    """The card, the libraries that took part, and the command."""
    names = ("cupy", "torch", "transformers", "flashinfer")
    versions = [f"{name} {sys.modules[name].__version__}" for name in names if name in sys.modules]
    command = " ".join(["python -m benchmarks", *sys.argv[1:]])
    card = torch.cuda.get_device_name()
    return f"{card}; CUDA {torch.version.cuda}, {', '.join(versions)}. Command: `{command}`"


def _save(tables: dict[str, Table], folder: Path, plot: bool) -> None:
    (folder / "results.md").write_text(markdown(_setup(), tables.values()), encoding="utf-8")
    plain = {name: dataclasses.asdict(table) for name, table in tables.items()}
    (folder / "results.json").write_text(json.dumps(plain))
    if plot:
        from .plot import save_plot

        title = f"From logits to tokens: {torch.cuda.get_device_name()}, V = {VOCAB:,}, bfloat16"
        save_plot(tables["main"], title, folder / "results.png")


if __name__ == "__main__":
    sys.exit(main())
