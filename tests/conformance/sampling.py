"""The reference for sampling."""

import numpy as np


def probabilities(logits, draw):
    """By sorting, in float64. Tokens tied with the last one kept stay too."""
    logits = logits.astype(np.float64)
    weights, order = np.exp((logits - logits.max()) * draw.inverse_temperature), np.argsort(-logits)
    if draw.top_k:
        weights[logits < logits[order[min(draw.top_k, len(order)) - 1]]] = 0
    if draw.top_p < 1:
        weights[logits < logits[order[weights[order].cumsum().searchsorted(draw.top_p * weights.sum())]]] = 0
    weights[weights < draw.min_p] = 0
    return weights / weights.sum()
