"""One of each class that users may store. The pickles beside this file hold what these built."""

import numpy as np

import cupydecode as cd

TABLE = np.log(np.float32([[1, 2, 3, 4], [4, 1, 2, 3], [2, 5, 1, 2], [3, 3, 1, 3]]) / 10)


def decoded(params, **options):
    decoder = cd.Decoder(1, vocab_size=4, max_length=16, top_logprobs=2, like=TABLE, **options)
    decoder.start(0, [1], params)
    while not decoder.done():
        decoder.step(TABLE[decoder.state.last_tokens])
    return decoder


def searched(params, trie):
    search = cd.BeamSearch(1, beam_width=3, vocab_size=4, max_length=9, trie=trie, like=TABLE)
    search.start(0, [1], params)
    tokens = [1]
    while not search.done():
        tokens, _ = search.step(TABLE[tokens])
    return search


def version_1():
    shared = {
        "max_new_tokens": 6,
        "min_new_tokens": 2,
        "end_ids": [0],
        "logit_bias": {2: 0.5},
        "repetition_penalty": 1.2,
        "no_repeat_ngram_size": 3,
        "bad_words": [[3, 3]],
    }
    filters = {"temperature": 0.8, "top_k": 3, "top_p": 0.95, "min_p": 0.01, "seed": 5}
    sampling = cd.SamplingParams(
        **shared,
        **filters,
        frequency_penalty=0.1,
        presence_penalty=0.2,
        stop_sequences=[[2, 2]],
        logprobs="raw",
    )
    beam = cd.BeamParams(**shared, length_penalty=0.6, early_stopping="never")
    trie = cd.TokenTrie([[1, 2, 0], [1, 3, 0], [2, 1, 3, 0]])
    decoder, search = decoded(sampling), searched(beam, trie)
    return {
        "SamplingParams": sampling,
        "default SamplingParams": cd.SamplingParams(),
        "BeamParams": beam,
        "default BeamParams": cd.BeamParams(),
        "TokenTrie": trie,
        "Status": cd.Status.NO_CANDIDATE,
        "Sample": cd.sample(TABLE, **filters, logprobs="raw", top_logprobs=2),
        "Completion": decoder.result(0),
        "DecoderState": decoder.state,
        "Hypothesis": search.result(0)[0],
        "BeamResults": search.results(),
        "BeamHypotheses": search.hypotheses,
    }


def version_2():
    rules = {"allowed_ids": [1, 2, 3], "forced_tokens": {1: 3}, "max_new_tokens": 7}
    sampling = cd.SamplingParams(
        **rules,
        seed=2,
        logprobs="filtered",
        stop_strings=["aaa"],
        thinking_budget=2,
        thinking_start=[1],
        thinking_end=[2, 3],
    )
    decoder = decoded(sampling, token_bytes=[b"", b"a", b"b", b"\xc3\xa9"])
    return version_1() | {
        "newer SamplingParams": sampling,
        "newer BeamParams": cd.BeamParams(**rules, normalize="after"),
        "Score": cd.score(TABLE, [1, 0, -1, 3], ranks=True, entropy=True, top_logprobs=2),
        "Completion with text": decoder.result(0),
        "Update": decoder.poll(wait=True)[0],
    }


def pool(like):
    """A `BeamHypotheses` is the one class that stores which library and device it is on."""
    hypotheses = cd.BeamHypotheses.empty(like=like)
    hypotheses.reshape(3, 2, 5)
    hypotheses.init(7)
    return hypotheses
