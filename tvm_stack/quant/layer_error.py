"""Which of an artifact's matrices lose most beside its source."""

import collections
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from tvm_stack.artifact.manifest import Manifest
from tvm_stack.artifact.weight_files import WeightFiles
from tvm_stack.artifact.weights import DRAFT_PREFIX, Part, Weight
from tvm_stack.checkpoints.hub import Location
from tvm_stack.errors import SourceError, TvmStackError, first_line
from tvm_stack.formats import dequantize
from tvm_stack.frontend.decoder.importer import read_source
from tvm_stack.frontend.decoder.source import quiet_transformers
from tvm_stack.quant.rules import short_name
from tvm_stack.quant.samples import as_answers
from tvm_stack.quant.sensitivity import LENGTH, TOKENS, Floats, measure_losses
from tvm_stack.quant.shifts import factors


class Loss(msgspec.Struct, frozen=True):
    name: str  # as `--keep` takes it
    format: str
    kl: float  # estimated, in nats, were this the only matrix that differs from the source's
    share: float  # its share of the sum over all matrices


class _Place(NamedTuple):
    part: Part
    weight: Weight
    first: int  # the row of the weight at which the part begins


def matrix_losses(folder: Path, manifest: Manifest, location: Location, ids: list[int]) -> list[Loss]:
    """Each inexact matrix's loss on the first of these tokens, largest first."""
    places: dict[Part, list[_Place]] = collections.defaultdict(list)  # the pieces of a table go together
    for weight in manifest.weights:
        starts = np.cumsum([0, *(part.rows for part in weight.parts)]).tolist()
        for part, start in zip(weight.parts, starts, strict=False):
            # A regrouped part is exact, and a draft head changes no answer.
            if weight.format.bits < 32 and not part.regrouped and not part.source.startswith(DRAFT_PREFIX):
                places[replace(part, start=0, rows=0)].append(_Place(part, weight, start))
    if not places:
        return []

    def stored(part: Part, start: int, rows: Floats) -> Floats:
        values, columns = np.empty_like(rows), rows.shape[1]
        for own, weight, first in places[part]:
            if len(taken := np.arange(max(start, own.start), min(start + len(rows), own.start + own.rows))):
                shifted = dequantize(
                    files.read_rows(weight, first + taken - own.start), weight.format, columns
                )
                values[taken - start] = shifted / factors(weight.shifts, columns)
        return values

    count = -(-len(ids := ids[:TOKENS]) // LENGTH)
    sequences = np.array(ids[: len(ids) // count * count], np.int32).reshape(count, -1)
    try:
        with quiet_transformers(), WeightFiles(folder, manifest) as files:
            source = read_source(location)
            source.require_tensors()
            losses = measure_losses(source, places, stored, as_answers(sequences, manifest.text))
    except TvmStackError:
        raise
    except Exception as error:  # the model's own code, or a source of other shapes
        raise SourceError(
            f"Cannot measure each matrix against {location.source.model} ({first_line(error)}). "
            "`--layers 0` compares without that."
        ) from error
    total, joined = sum(losses.values()), collections.defaultdict[tuple[str, str], float](float)
    for part, kl in losses.items():  # a matrix may be stored as several parts
        joined[short_name(part.source), places[part][0].weight.format.name] += kl
    ranked = sorted(joined.items(), key=lambda item: -item[1])
    return [Loss(name, form, kl, kl / total) for (name, form), kl in ranked if kl > 0]
