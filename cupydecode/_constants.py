"""Numbers that Python and the kernels share. `MACROS` hands them to kernels/."""

import enum

# The limits that the manual states.
ID_BITS = 21  # Any id fits in this many bits.
MAX_VOCAB = 2**ID_BITS
MAX_LENGTH = 2**20
MAX_SLOTS = 2**16
MAX_BEAM_WIDTH = 1024
MAX_TOP_LOGPROBS = 128
MAX_END_IDS = 64
MAX_BIASED_IDS = 1024
MAX_TEMPERATURE = 1e38  # Higher ones count as this, whose reciprocal is still a normal float32.
MAX_PHRASE_IDS = 1024  # This limits a request's longer bad words, and its stop sequences, in total.
MAX_STOP_BYTES = 1024  # One warp holds a bit for each byte of a request's stop strings.
MAX_THINKING_IDS = 64  # This limits `thinking_start`, and all of `thinking_end` in total.
MAX_WRAP_UP_IDS = 256
MAX_CHARACTER_WAIT = 8  # A thinking budget waits this many ids at most for a character to end.
MAX_DRAFTS = 64
MAX_MATCH = 128  # `lookup` compares at most this many ids.
MAX_DRY_MATCH = 64  # DRY counts a repeat up to this length.
MAX_HEAD_FEATURES = 256
MAX_LAYER_AXIS = 2**28  # This limits each axis of an array that `layers` takes.

FOREVER = 2 * MAX_LENGTH  # This is more tokens than any request generates.
MAX_MARK_COUNT = 10  # A token's count in the output fits in its 4-bit mark up to this.
DRY_SETTINGS = 68  # A slot's memory for DRY starts with this many words of settings.
SMALL_DRY_TABLE = 256  # DRY first tries a hash table of this many entries.
MAX_UNRESOLVED_ROWS = 2048  # A longer slot map is checked for repeats by a kernel of its own.
IN_FLIGHT = 4  # A thread of a copying kernel starts this many accesses before it waits for any.
ATTEND_QUERIES = 8  # A block of `attend` takes this many queries,
ATTEND_TILE = 16  # and each of its warps this many positions at once.
PART_HEADER = 4  # A part in kernels/layers/partial_softmax.cuh starts with this many floats.

# Changing any number from here on changes which token a seed draws. The first three say how a row's
# ids are grouped, as the picture in kernels/row/shares.cuh shows.
CHUNK = 8
SLAB = 1024
TILES = 128
SHORT_LIST = 128  # Up to this top-k, a token is drawn directly from the list of kept tokens.
PROPOSALS = 8  # Otherwise, rejection sampling tries this many draws from the unfiltered row first.


class Status(enum.IntEnum):
    """Whether a row of logits gave a token, and if not, why."""

    OK = 0
    NAN_LOGITS = 1
    NO_CANDIDATE = 2
    BAD_PARAMETER = 3
    GRAMMAR_FAILED = 4
    STALE_MASK = 5


class Finish(enum.IntEnum):
    """The state of a slot's request. From `END` on, it has ended."""

    IDLE = 0
    RUNNING = 1
    END = 2
    STOP = 3
    LENGTH = 4
    ERROR = 5
    CANCELLED = 6
    COMPLETE = 7  # Nothing can follow in its grammar. Users see this as a stop.


class Logprobs(enum.IntEnum):
    """Which distribution reported log-probabilities describe."""

    NONE = 0
    RAW = 1
    FILTERED = 2


class EarlyStopping(enum.IntEnum):
    """At which length a search with a full pool scores its best live beam, to see if it goes on."""

    AT_ONCE = 0
    PRESENT_LENGTH = 1
    FULL_LENGTH = 2


class Normalize(enum.IntEnum):
    """When a beam's row becomes log-probabilities: before its edits, after them too, or never."""

    BEFORE = 0
    AFTER = 1
    NEVER = 2


class Activation(enum.IntEnum):
    """What `layers.linear` applies to its gate."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    RELU = 3


_NUMBERS = {name: value for name, value in list(globals().items()) if name.isupper()}
_ENUMS: dict[str, type[enum.IntEnum]] = {
    "STATUS": Status,
    "FINISH": Finish,
    "LOGPROBS": Logprobs,
    "EARLY_STOPPING": EarlyStopping,
    "NORMALIZE": Normalize,
    "ACTIVATION": Activation,
}
MACROS = _NUMBERS | {
    f"{prefix}_{code.name}": code.value for prefix, kind in _ENUMS.items() for code in kind
}

# The values of the argument `logprobs`, and the code of each.
LOGPROB_MODES = {mode.name.lower() if mode else None: mode.value for mode in Logprobs}
