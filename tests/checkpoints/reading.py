"""A checkpoint as the importer reads it, beside the model that it should be."""

import json
import math
from dataclasses import replace

import numpy as np

from tests.models import BEST_VARIANT, expected_logits
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.building.options import build_options
from tvm_stack.checkpoints.hub import SourceOptions, locate
from tvm_stack.formats import dequantize
from tvm_stack.frontend.decoder.source import SourceModel
from tvm_stack.quant.passthrough import KeptValues

TOKENS = np.random.default_rng(0).integers(3, 200, size=(1, 9), dtype=np.int32)


def read(path, **options):
    source = SourceModel(locate(str(path), options=SourceOptions(**options)))
    source.require_tensors()
    return source


def assert_same_logits(source, model):
    assert not source.unused
    np.testing.assert_allclose(source.logits(TOKENS)[0], expected_logits(model, TOKENS[0]), atol=1e-4)


def edit_config(folder, name="config.json", **changes):
    path = folder / name
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def stored(source, names, quant=None, transposed=False):
    """What a build would store for these parameters: {name: (format, values)}, and its `KeptValues`."""
    options = replace(build_options(BEST_VARIANT, quant or "q8", None, None), quant_given=bool(quant))
    kept, found = KeptValues(source, options.quant, options.quant_given), {}
    for name in names:
        form, shape = kept.formats.get(name, options.matrices), source.tensors[name].shape
        shape = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
        rows = math.prod(shape[:-1])
        weight = Weight(name, (rows, shape[-1]), form, (Part(name, rows, transposed),))
        weight, orders = kept.arranged(weight, may_regroup=True)
        values = np.concatenate([dequantize(x, weight.format, shape[-1]) for x in kept.encode(weight)])
        if orders is not None:
            values = np.take_along_axis(
                values.reshape(len(orders), -1, shape[-1]), orders.argsort()[:, None], 2
            )
        values = values.reshape(shape)
        found[name] = weight.format.name, values.swapaxes(-1, -2) if transposed else values
    return found, kept
