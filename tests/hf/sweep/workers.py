"""Runs a function on many items in other processes, and outlives those that crash or hang."""

import collections
import multiprocessing
import multiprocessing.connection
import time

_CONTEXT = multiprocessing.get_context("spawn")  # A forked process could not use CUDA.
_SECONDS_TO_START = 120


class _Worker:
    def __init__(self, function):
        self.pipe, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(function, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.item, self.deadline = None, time.monotonic() + _SECONDS_TO_START

    def stop(self):
        self._process.kill()
        self._process.join()
        self.pipe.close()


def _serve(function, pipe):
    pipe.send(None)  # This says that the imports are done, so that they count against no item.
    while True:
        pipe.send(function(pipe.recv()))


def run_all(function, items, jobs, seconds):
    """Yields each item with its result, or with an exception if its process gave none in time."""
    waiting = collections.deque(items)
    workers = [_Worker(function) for _ in range(min(jobs, len(waiting)))]
    try:
        while workers:
            ready = multiprocessing.connection.wait([each.pipe for each in workers], timeout=1)
            now = time.monotonic()
            for worker in [each for each in workers if each.pipe in ready or now > each.deadline]:
                try:
                    if worker.pipe not in ready:
                        raise TimeoutError(f"it took more than {seconds} seconds")
                    result, is_alive = worker.pipe.recv(), True
                except (EOFError, ConnectionError):
                    result, is_alive = ChildProcessError("its process crashed"), False
                except TimeoutError as error:
                    result, is_alive = error, False
                if worker.item is not None:
                    yield worker.item, result
                elif not is_alive:
                    raise ChildProcessError("a worker could not start")
                if is_alive and waiting:
                    worker.item, worker.deadline = waiting.popleft(), time.monotonic() + seconds
                    worker.pipe.send(worker.item)
                else:
                    worker.stop()
                    workers.remove(worker)
                    workers += [_Worker(function)] if waiting else []
    finally:
        for worker in workers:
            worker.stop()
