"""The plain torch routes under torch.compile, compiled separately for each batch size."""

from __future__ import annotations

import torch

from ..tasks import Task
from . import Route, torch_routes


def routes(task: Task) -> dict[str, Route]:
    torch.compiler.reset()  # Otherwise torch stops compiling a function after too many shapes.
    return {
        name: torch.compile(route, dynamic=False, fullgraph=True)
        for name, route in torch_routes.routes(task).items()
    }
