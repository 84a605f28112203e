"""Run the library on an edited copy of kernels/, in a process of its own."""

import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_python(code, cwd=ROOT):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=300)


def edited_copy(folder, file, old, new):
    """A copy of the project in `folder`, with `old` replaced by `new` in kernels/`file`."""
    for part in ("cupydecode", "kernels", "tests"):
        shutil.copytree(ROOT / part, folder / part, ignore=shutil.ignore_patterns("__pycache__"))
    path = folder / "kernels" / file
    text = path.read_text()
    assert text.count(old) == 1
    path.write_text(text.replace(old, new))
    return folder
