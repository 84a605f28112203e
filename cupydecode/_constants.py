"""Numbers that Python and the kernels share. `MACROS` hands them to kernels/."""

import enum

# Stated limits.
ID_BITS = 21  # that hold any id
MAX_VOCAB = 2**ID_BITS
MAX_LENGTH = 2**20
MAX_SLOTS = 2**16
MAX_BEAM_WIDTH = 1024
MAX_TOP_LOGPROBS = 128
MAX_END_IDS = 64
MAX_BIASED_IDS = 1024
MAX_TEMPERATURE = 1e38  # higher ones count as this, whose reciprocal is still a normal float32
MAX_PHRASE_IDS = 1024  # in all of a request's longer bad words, and in all of its stop sequences
MAX_STOP_BYTES = 1024  # in all of its stop strings: a bit for each in one warp
MAX_THINKING_IDS = 64  # in what opens a block of thinking, and in what closes it
MAX_DRAFTS = 64
MAX_MATCH = 128  # ids that `lookup` compares

MAX_MARK_COUNT = 12  # up to this, a token's count in the output fits in its mark
MAX_UNRESOLVED_ROWS = 2048  # a longer slot map is checked for repeats by a kernel of its own
IN_FLIGHT = 4  # accesses that a thread of a copying kernel starts before it waits for any

# How a row's ids are grouped (kernels/row/shares.cuh has the picture). Changing any number from
# here on changes which token a seed draws.
CHUNK = 8
SLAB = 1024
TILES = 128
SHORT_LIST = 128  # up to this top-k, the kept tokens race directly
PROPOSALS = 8  # draws from the unfiltered row that are tried before that race


class Status(enum.IntEnum):
    """Whether a row of logits gave a token, and if not, why."""

    OK = 0
    NAN_LOGITS = 1
    NO_CANDIDATE = 2
    BAD_PARAMETER = 3


class Finish(enum.IntEnum):
    """Where a slot's request stands. From `END` on, it is over."""

    IDLE = 0
    RUNNING = 1
    END = 2
    STOP = 3
    LENGTH = 4
    ERROR = 5
    CANCELLED = 6


class Logprobs(enum.IntEnum):
    """Which distribution reported log-probabilities describe."""

    NONE = 0
    RAW = 1
    FILTERED = 2


class Patience(enum.IntEnum):
    """At which length a search with a full pool scores its best live beam, to see if it goes on."""

    NONE = 0
    PRESENT_LENGTH = 1
    FULL_LENGTH = 2


class Normalize(enum.IntEnum):
    """When a beam's row becomes log-probabilities: before its edits, after them too, or never."""

    BEFORE = 0
    AFTER = 1
    NEVER = 2


MACROS = {name: value for name, value in list(globals().items()) if name.isupper()} | {
    f"{kind.__name__.upper()}_{code.name}": code.value
    for kind in (Status, Finish, Logprobs, Patience, Normalize)
    for code in kind
}

# As callers spell them.
LOGPROB_MODES = {mode.name.lower() if mode else None: mode.value for mode in Logprobs}
