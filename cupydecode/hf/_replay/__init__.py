"""Runs the model for the decoding loop: from CUDA graphs where it may, and otherwise eagerly."""

NO_REMEDY = "The output is the same, and nothing needs to be done"
LEAVE_OUT = "Leave that out to get the graph"
TRUST = "If it keeps no state in Python, pass trust=True to enable to get the graph"
NO_MEMORY = "the GPU has too little free memory", "Free some, or use a smaller batch"


class CannotReplay(Exception):
    """Says why a call runs without a graph, in a clause, and what to do about it, in a sentence."""

    def __init__(self, cause: str, remedy: str = NO_REMEDY) -> None:
        super().__init__(cause, remedy)

    def __str__(self) -> str:
        return "{}. {}.".format(*self.args)
