"""The plain torch routes under torch.compile, which sees each batch size as fixed."""

from __future__ import annotations

import torch

from ..tasks import Task
from . import Route, torch_routes


def routes(task: Task) -> dict[str, Route]:
    torch.compiler.reset()  # it stops compiling a function that has had too many shapes
    return {
        name: torch.compile(route, dynamic=False, fullgraph=True)
        for name, route in torch_routes.routes(task).items()
    }
