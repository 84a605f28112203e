"""Packs new requests as kernels/decoder/start.cu reads them."""

import dataclasses
import functools
from typing import Any

import numpy as np

from .._constants import FOREVER, LOGPROB_MODES, MAX_MARK_COUNT
from .._params import SamplingParams
from .._requests.gpu import RequestUpload, flatten_sequences
from .._requests.requests import Request, Requests
from .._runtime import Packed, Template, layout_of, pack
from ..reference.thinking import Thinking
from .config import Config
from .dry import dry_settings
from .text import cached_stop_strings, output_bytes

_OWN_FIELDS = "common.slot", "common.ids_offset", "seed", "dry_address"


def pack_requests(
    requests: Requests[SamplingParams], config: Config, dry_addresses: dict[int, int]
) -> RequestUpload:
    upload = RequestUpload(config.vocab_size)
    # From the second request with the same parameters and prompt length, a template saves time.
    templates: dict[tuple[int, int], Template | None] = {}
    for request in requests.each:
        key, address = (
            (id(request.params), request.prompt_length),
            dry_addresses.get(request.slot, 0),
        )
        if len(request.output) or request.thinking or key not in templates:
            templates.setdefault(key)
            upload.headers.append(_header(upload, config, request, address).data)
            continue
        if (template := templates[key]) is None:
            blank = dataclasses.replace(request, slot=0, first=0, seed=0)
            template = templates[key] = Template(_header(upload, config, blank, 0), _OWN_FIELDS)
        upload.headers.append(template.fill((request.slot, request.first, request.seed, address)))
    return upload


def pack_copies(first: Request[SamplingParams], config: Config, seeds: list[int]) -> RequestUpload:
    """Packs a copy of `first` for each slot, with no loop in Python."""
    upload, layout = RequestUpload(config.vocab_size), layout_of("DecoderHeader")
    headers = np.frombuffer(bytearray(_header(upload, config, first, 0).data * len(seeds)), "u1")
    slots = np.arange(len(seeds), dtype="i8")
    columns: list[Any] = [slots.astype("i4"), slots * first.prompt_length, np.array(seeds, "u8")]
    for path, values in zip(_OWN_FIELDS, columns, strict=False):  # No copy uses DRY.
        offset = layout.locate(path)[0]
        np.ndarray(len(seeds), values.dtype, headers, offset, (layout.size,))[:] = values
    upload.headers = headers.view(f"V{layout.size}").tolist()
    return upload


def _header(
    upload: RequestUpload, config: Config, request: Request[SamplingParams], dry_address: int
) -> Packed:
    params, output = request.params, request.output
    automaton: list[int] = []
    counts: list[int] = []
    thinking = request.thinking and request.thinking.after(*output.tolist())
    if params.stop_strings and (table := config.token_bytes):
        hidden = max(thinking.stops_from - request.prompt_length, 0) if thinking else 0
        text = output_bytes(table.with_special, output[hidden:].tolist(), params.end_ids)
        automaton = cached_stop_strings(params.stop_strings).automaton(text)
    window = params._window
    if len(output) and (params.frequency_penalty or params.presence_penalty or window < FOREVER):
        counted = output[max(len(output) - window, 0) :]
        counts = np.concatenate(np.unique(counted, return_counts=True)).tolist()
    dry = (dry_settings(params), params.dry_breakers) if params.dry_multiplier else ((), ())
    stops = params.stop_sequences
    markers: tuple[Any, ...] = (), (), ()
    if thinking:
        closers = flatten_sequences(params._closers)
        markers = params.thinking_start, closers, params.thinking_wrap_up
    return pack(
        "DecoderHeader",
        vars(params),  # A field that is named after a parameter gets its value from here.
        common=upload.shared_header(request, large_counts=most_large_counts(request.max_new)),
        own_lists_offset=upload.lists(
            flatten_sequences(stops) if stops else (), automaton, *markers, counts, *dry
        ),
        seed=request.seed,
        dry_address=dry_address,
        window=window,
        top_k=params.top_k if 0 < params.top_k <= config.vocab_size else 0,
        logprobs=LOGPROB_MODES[params.logprobs],
        thinking=_thinking(thinking) if thinking else _no_thinking(),
        has_grammar=params.grammar is not None,
    )


def most_large_counts(length: int) -> int:
    """How many different ids an output of this length can hold more than MAX_MARK_COUNT times."""
    return length // (MAX_MARK_COUNT + 1)


def _thinking(thinking: Thinking) -> Packed:
    params, budget = thinking.params, thinking.params.thinking_budget
    return pack(
        "Thinking",
        state=pack("ThinkingState", thinking._asdict()),
        budget=FOREVER if budget is None else min(budget, FOREVER),
        opener_count=len(params.thinking_start),
        wrap_up_count=len(params.thinking_wrap_up),
        closers_count=sum(map(len, params._closers)),
        first_closer_count=len(params._closers[0]),
        opens_until=thinking.opens_until,
        hides_stops=not params.stop_in_thinking,
    )


@functools.cache
def _no_thinking() -> Packed:
    return Packed("Thinking", bytes(layout_of("Thinking").size))
