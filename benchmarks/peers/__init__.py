"""Time other libraries on a sampling task.

A route is one of a library's ways to get from logits to tokens. Each `*_routes` module has a
function `routes(task)`, which returns them by name.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

import torch
from torch import Tensor

from ..checks import DrawCheck
from ..measure import measure, summary
from ..results import Outcome
from ..tasks import Drawn, Task
from ..timing import device_time

Route = Callable[[Tensor], Tensor]

LIBRARIES = ("torch", "transformers", "FlashInfer")
COMPILING = ("compiled torch", "vLLM")  # These compile for seconds at each new shape.

_clock = functools.partial(device_time, back_to_back=False)


def time_peers(
    task: Task, check: DrawCheck, libraries: Iterable[str] = LIBRARIES
) -> dict[str, dict[str, Outcome]]:
    return {
        library: {
            name: measure(functools.partial(_draw, task, route), check, _clock)
            for name, route in module.routes(task).items()
        }
        for library in libraries
        if (module := _load(library))
    }


def _draw(task: Task, route: Route, number: int) -> Drawn:
    """Masks and logprobs go through torch for every peer. Unpacking the bitmask is not counted."""
    logits = task.logits(number)
    tokens = route(task.masked(logits))
    if not task.job.logprobs:
        return Drawn(tokens)
    logs = logits.log_softmax(1, dtype=torch.float32)
    best = logs.topk(task.job.top_logprobs).values if task.job.top_logprobs else None
    # A peer's bad token must reach the check, not a device-side assertion.
    chosen = logs.gather(1, tokens.long().clamp(0, task.vocab - 1)[:, None])[:, 0]
    return Drawn(tokens, chosen, best)


@functools.cache
def _load(library: str) -> ModuleType | None:
    try:
        return importlib.import_module(f".{library.lower().split()[0]}_routes", __name__)
    except Exception as error:  # A broken installation can raise anything.
        print(f"{library} is left out: {summary(error)}", file=sys.stderr)
        return None
