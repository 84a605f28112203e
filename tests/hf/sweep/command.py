"""Compares every class that can generate with plain generate, and writes the list of those that
replay right. It uses real graphs if there is a GPU, and prints why a class is not listed.
"""

import argparse
import functools
import logging
import warnings

from ...support.models import torch, transformers
from ...support.tiny_models import can_generate, generating_classes
from ..compare import _replay
from . import table, verdicts, workers

model_types = _replay.model_types


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.hf.sweep", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="sweep only this class, such as OPTForCausalLM")
    add("--jobs", type=int, default=1, help="the number of processes")
    add("--seconds", type=int, default=120, help="the time limit for each class")
    add("--verbose", action="store_true", help="also say why a listed class lacks a flag")
    add("--dry-run", action="store_true", help="leave the list as it is")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.names if not can_generate(name)]:
        parser.error(f"transformers has no class that can generate named {', '.join(unknown)}")
    if options.jobs < 1:
        parser.error("--jobs must be at least 1")

    judge = functools.partial(_judge, "cuda" if torch.cuda.is_available() else "cpu")
    names, results = options.names or generating_classes(), {}
    for name, found in workers.run_all(judge, names, options.jobs, options.seconds):
        if not isinstance(found, dict):
            print(f"{name}: {found}", flush=True)
            continue
        for key, (support, notes) in found.items():
            results[key] = support
            for note in notes if options.verbose or not support else ():
                print("(listed) " * bool(support) + note, flush=True)
    listed = [key for key, support in results.items() if support]
    print(
        f"On transformers {transformers.__version__}, {len({key.class_name for key in listed})} of "
        f"{len(names)} classes replay, with {len({key.model_type for key in listed})} model types."
    )
    if not options.dry_run:
        table.update(model_types.LIST, _replay.call.RELEASE, results, options.names)


def _judge(device, class_name):
    """Returns the class's verdicts, or says why it has no tiny config."""
    warnings.simplefilter("ignore")
    logging.disable()
    try:
        return verdicts.judge_class(class_name, device)
    except Exception as error:
        return verdicts.cause(error)
    finally:
        if device == "cuda":
            torch.cuda.synchronize()  # After a kernel's fault this raises, and ends the process.
