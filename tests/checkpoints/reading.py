"""A checkpoint as the importer reads it, beside the model that it should be."""

import json

import numpy as np

from tests.models import expected_logits
from tvm_stack.frontend.hub import SourceOptions, locate
from tvm_stack.frontend.source import SourceModel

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
