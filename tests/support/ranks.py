"""Real processes, joined by gloo over the loopback interface, that run functions on request."""

import datetime
import multiprocessing
import os
import traceback

import torch
import torch.distributed as dist

TIMEOUT_SECONDS = 90  # A first call on a GPU compiles its kernels.


class Ranks:
    """`run(n, function, ...)` calls `function(group, ...)` on n ranks, and lists their results."""

    def __init__(self, sizes, store, preload):
        context = multiprocessing.get_context("forkserver")  # This imports torch only once.
        context.set_forkserver_preload(preload)
        self._pipes, self._processes = [], []
        for rank in range(max(sizes)):
            parent_end, child_end = context.Pipe()
            process = context.Process(
                target=_serve, args=(rank, sizes, store, child_end), daemon=True
            )
            process.start()
            child_end.close()
            self._pipes.append(parent_end)
            self._processes.append(process)

    def run(self, size, function, *arguments):
        for pipe in self._pipes[:size]:
            pipe.send((size, function, arguments))
        answers = [pipe.recv() for pipe in self._pipes[:size]]
        failures = [failure for _, failure in answers if failure]
        assert not failures, failures[0]
        return [result for result, _ in answers]

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()


def _serve(rank, sizes, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
    dist.init_process_group("gloo", f"file://{store}", timeout, max(sizes), rank)
    groups = {size: dist.new_group(list(range(size)), timeout) for size in sizes}
    while True:
        size, function, arguments = pipe.recv()
        try:
            pipe.send((function(groups[size], *arguments), None))
        except BaseException:  # pytest's failures do not derive from Exception.
            pipe.send((None, traceback.format_exc()))
