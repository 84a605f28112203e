"""A plain sampler with a choice of tie rules, into which the tests plant faults."""

import numpy as np

TIE_RULES = ["lowest id", "highest id", "random", "all", "all in top-k", "all in top-p"]


def weights_of(row, temperature=1.0):
    row = np.asarray(row, np.float64)
    with np.errstate(invalid="ignore"):
        return np.exp(np.where(row == row.max(), 0, (row - row.max()) / (temperature or 1)))


def keep(row, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0, ties="lowest id", cumsum=np.cumsum):
    """The boolean row of the tokens that the filters keep."""
    ids, weights = np.arange(len(row)), weights_of(row, temperature)
    shuffled = np.random.default_rng(0).permutation(ids)
    order = np.lexsort(({"highest id": -ids, "random": shuffled}.get(ties, ids), -row))

    def first(count, with_ties):
        return order[row[order] >= row[order[:count][-1]]] if with_ties else order[:count]

    if top_k := 1 if temperature == 0 else top_k:
        order = first(top_k, ties in ("all", "all in top-k"))
    if top_p < 1:
        mass = cumsum(weights[order] / weights[order].sum())
        order = first(np.count_nonzero(mass < top_p) + 1, ties in ("all", "all in top-p"))
    return np.isin(ids, order) & (weights >= min_p)


def draw(weights, count=20_000, seed=0):
    return np.random.default_rng(seed).choice(len(weights), count, p=weights / weights.sum())


def draw_kept(kept, row, options, count=20_000):
    return draw(kept * weights_of(row, options.get("temperature", 1)), count)
