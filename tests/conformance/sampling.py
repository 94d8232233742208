"""The reference for sampling."""

import numpy as np


def probabilities(logits, draw, cutoffs=None):
    """By sorting, in float64. Tokens tied with the last one kept stay too."""
    logits = logits.astype(np.float64)
    weights, order = np.exp((logits - logits.max()) * draw.inverse_temperature), np.argsort(-logits)
    if draw.top_k:
        weights[logits < logits[order[min(draw.top_k, len(order)) - 1]]] = 0
    if draw.top_p < 1:
        weights[logits < logits[order[weights[order].cumsum().searchsorted(draw.top_p * weights.sum())]]] = 0
    weights[weights < draw.min_p] = 0
    return _cut(weights / weights.sum(), *cutoffs) if cutoffs else weights / weights.sum()


def _cut(chances, typical_p, epsilon, eta):
    def entropy():
        return -sum(chance * np.log(chance) for chance in chances if chance)

    def only(kept):
        return chances * kept / chances[kept].sum()

    if typical_p < 1:
        with np.errstate(divide="ignore"):
            distance = np.abs(np.log(chances) + entropy())
        order = np.argsort(distance)
        chances = only(distance <= distance[order[chances[order].cumsum().searchsorted(typical_p)]])
    chances = only(chances >= min(epsilon, chances.max()))
    return only(chances >= min(eta, eta**0.5 * np.exp(-entropy()), chances.max()))
