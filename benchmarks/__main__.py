"""Time cupydecode and other libraries on a GPU. Needs torch, CuPy and, for --out, matplotlib."""

from __future__ import annotations

import argparse
import dataclasses
import importlib.util
import json
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import torch

from .inputs import VOCAB
from .measure import summary
from .report import cell_text, markdown
from .results import Outcome, Table
from .sections import SECTIONS, section
from .timing import shared_stream


def main() -> int:
    options = _parse()
    if options.checkout:
        _import_from(options.checkout)
    names = options.sections or list(SECTIONS)
    baselines = _time_baseline(options.baseline, names) if options.baseline else {}
    tables: dict[str, Table] = {}
    with shared_stream():
        for name in names:
            table = tables[name] = _run(name, options.peers)
            table.cells = [
                dataclasses.replace(cell, baseline=baselines.get((name, cell.row, cell.column)))
                for cell in table.cells
            ]
            if options.out:
                _save(tables, options.out, plot=name == "main" and options.peers)
    print(markdown(_setup(), tables.values()))
    return int(any(table.failed for table in tables.values()))


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument(
        "--no-peers", dest="peers", action="store_false", help="skip the other libraries"
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="write results.md, results.png and results.json"
    )
    parser.add_argument(
        "--checkout", type=Path, metavar="DIR", help="time the cupydecode in this folder instead"
    )
    parser.add_argument(
        "--baseline", type=Path, metavar="DIR", help="time the cupydecode in this folder as well"
    )
    options = parser.parse_args()
    for folder in filter(None, (options.checkout, options.baseline)):
        if not (folder / "cupydecode" / "__init__.py").exists():
            parser.error(f"{folder} is not a checkout of cupydecode")
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {min(unknown)!r}; choose from {', '.join(SECTIONS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of torch")
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    return options


def _import_from(checkout: Path) -> None:
    spec = importlib.util.spec_from_file_location("cupydecode", checkout / "cupydecode/__init__.py")
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


def _time_baseline(checkout: Path, names: list[str]) -> dict[tuple[str, str, str], Outcome]:
    """Another checkout's times by section, row and column, without the cases that it cannot run."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["--no-peers", "--checkout", checkout, "--out", folder]
        command = [sys.executable, "-m", __package__, *names, *options]
        subprocess.run(command, stdout=subprocess.DEVNULL)
        tables = json.loads(Path(folder, "results.json").read_text())
    return {
        (name, cell["row"], cell["column"]): Outcome(**cell["ours"])
        for name, table in tables.items()
        for cell in table["cells"]
    }


def _run(name: str, peers: bool) -> Table:
    table, start = section(name).table(), time.perf_counter()
    try:
        torch.manual_seed(0)
        for cell in section(name).cells(peers):
            table.cells.append(cell)
            text = cell.ours.error or cell_text(cell, table.as_speedup)
            elapsed = time.perf_counter() - start
            print(f"[{name} {elapsed:.1f} s] {cell.row}, {cell.column}: {text}", file=sys.stderr)
    except Exception as error:  # Keep the cells so far, and go on to the other sections.
        traceback.print_exc()
        table.error = summary(error)
    return table


def _setup() -> str:
    """A line that names the GPU, the versions of the libraries that were timed, and the command."""
    names = ("cupy", "torch", "transformers", "flashinfer", "vllm")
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
