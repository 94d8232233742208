"""What a manifest's parts must say of each other. Kernels trust these numbers, so they are checked first."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable
from functools import partial
from typing import Any

import msgspec

from tvm_stack.artifact.conditions import OPERATORS, Term
from tvm_stack.artifact.entry_points import (
    CROSS_WINDOW,
    PACKED_TOKENS,
    PACKING_ENTRY_POINTS,
    TENSOR_ENTRY_POINTS,
    EntryPoints,
    decoder_entry_points,
    state_groups,
)
from tvm_stack.artifact.files import is_inner_name
from tvm_stack.artifact.manifest import (
    GRAPH_FILE,
    MANIFEST_FILE,
    SIGNATURE_FILE,
    Library,
    Manifest,
    rank_folder,
)
from tvm_stack.artifact.tensors import POOLING_MODES, EncoderInfo, TensorInfo
from tvm_stack.artifact.weights import Weight
from tvm_stack.formats import FORMATS, ArrayType

_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64"}
_DTYPES |= {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_TARGET = re.compile(r"[A-Za-z0-9][\w.-]*")
_MOST_AXES, _MOST_ELEMENTS, _DEEPEST_TERM = 32, 2**48, 200
_PAGE_TOKENS, _KV_SCALE_BYTES = 16, 2
_KV_DTYPES = "float32", "float16", "int8", "e4m3"
_ENCODER_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}


def check_consistency(manifest: Manifest) -> None:
    """Raises a ValueError whose message goes on from "the manifest is damaged"."""
    has_tensors = manifest.signature is not msgspec.UNSET
    _need(manifest.generates != has_tensors, "it must have either `model` or `tensors`")
    _need(manifest.generates or not manifest.ranks, "a tensor model has ranks")
    _check_names(manifest)
    ranks, version = len(manifest.ranks), manifest.format_version
    # Version 1 has no ranks, and version 2 always has some.
    _need(ranks != 1 and version != (1 if ranks else 2), "its ranks do not fit its version")
    if ranks:
        _check_ranks(manifest)
    else:
        _check_model(manifest)
    if manifest.generates and manifest.model.max_source:
        _need(len(manifest.towers) == 1 and not ranks, "an encoder-decoder must have one tower, and no ranks")
    for modality in manifest.towers:
        _check_tower(manifest.of_tower(modality), manifest)


def _check_tower(tower: Manifest, owner: Manifest) -> None:
    plain = owner.generates and not tower.generates and not tower.towers
    _need(plain, "a tower is not a language model's tensor model")
    check_consistency(tower)
    targets = ({library.target for library in each.libraries} for each in (tower, owner))
    _need(next(targets) == next(targets), "a tower has other targets than its decoder")
    outputs = [(spec.dtype, spec.shape[-1:]) for spec in tower.tensors.outputs]
    _need(outputs == [("float32", (owner.model.media_width,))], "a tower's output is not rows of media_width")


def _check_ranks(manifest: Manifest) -> None:
    _need(manifest.libraries == manifest.ranks[0].libraries, "its libraries are not those of rank 0")
    _check_weights(manifest.weights)
    for index, rank in enumerate(manifest.ranks):
        _need(f"{rank_folder(index)}/{GRAPH_FILE}" in manifest.files, f"it lists no graph for rank {index}")
        _need(_shared(rank.libraries) == _shared(manifest.libraries), f"rank {index} has other libraries")
        _check_names(part := manifest.of_rank(index))
        _check_model(part)


def _shared(libraries: Iterable[Library]) -> list[tuple[object, ...]]:
    """What ranks must agree on, to take the same steps."""
    return [(each.target, each.max_step_tokens, each.max_head_rows, each.state) for each in libraries]


def _check_weights(weights: Collection[Weight]) -> None:
    _need_distinct((weight.name for weight in weights), "weights")
    for weight in weights:
        _need(weight.format == FORMATS.get(weight.format.name), f"{weight.name} has an unknown format")
        _need(len(weight.shape) == 2 or not weight.format.quantized, f"{weight.name} is not a matrix")
        _check_arrays(weight.arrays.values(), weight.name)
        for column, exponent in weight.shifts:
            inside = weight.shape and 0 <= column < weight.shape[-1] and abs(exponent) < 128
            _need(inside, f"{weight.name} has a shift out of range")


def _check_model(manifest: Manifest) -> None:
    _need_one_of(manifest.quant, FORMATS, "quant")
    _need_distinct((library.target for library in manifest.libraries), "libraries")
    _check_weights(manifest.weights)
    weights = {weight.name: weight for weight in manifest.weights}
    for library in manifest.libraries:
        _check_library(library, weights)
    if manifest.generates:
        _check_language(manifest)
    else:
        _check_tensors(manifest.tensors, manifest.libraries)
        for library in manifest.libraries:
            _need_entry_points(library, TENSOR_ENTRY_POINTS, PACKING_ENTRY_POINTS)


def _need_entry_points(library: Library, *allowed: EntryPoints) -> None:
    _need(library.entry_points in allowed, f"the entry points of {library.target} do not fit the model")


def _check_names(manifest: Manifest) -> None:
    needed = [GRAPH_FILE, *(name for library in manifest.libraries for name in library.files)]
    if manifest.generates:
        needed += manifest.text.files
    elif manifest.tensors.encoder:
        needed += manifest.tensors.encoder.files
    for name in (*manifest.files, *needed):
        _need(is_inner_name(name), f"it names {name!r:.80}, outside the artifact")
        _need(name in manifest.files, f"it gives no hash for {name}")
        _need(name not in (MANIFEST_FILE, SIGNATURE_FILE), f"it lists {name}, which can have no hash")


def _check_library(library: Library, weights: dict[str, Weight]) -> None:
    target = library.target
    _need(_TARGET.fullmatch(target), f"{target!r:.80} is not a target's name")
    _need(len(library.requires.matrix_shape) in (0, 3), f"the matrix_shape of {target} is not M, N and K")
    _need(len({type(kernel.chip) for kernel in library.kernels}) < 2, f"{target} has two kinds of chip")
    _need(not library.step or library.requires.device != "cpu", f"{target} has a GPU's step functions")
    _check_arrays([*library.pools, *(library.step.workspace if library.step else ())], target)
    for parameter in library.parameters:
        name = parameter.weight
        _need(name in weights, f"it has no record of the weight {name}")
        _check_arrays(parameter.arrays, name)
        taken = list(map(_contents, parameter.arrays))
        stored = list(map(_contents, weights[name].arrays.values()))
        _need(taken if parameter.pack else taken == stored, f"{target} takes {name} in arrays that it lacks")
    kernels = {each.kernel for each in library.parameters if each.kernel}
    _need(kernels <= dict(library.kernel_specs).keys(), f"a weight of {target} names a kernel that it lacks")
    for name, spec in library.kernel_specs:
        _json_object(spec or "{}", f"the spec of the kernel {name}")
    for name, record in library.records:
        fields = _json_object(record, f"the record {name}")
        kernel, changes = fields.get("kernel", ""), fields.get("changes", {})
        _need(isinstance(kernel, str) and isinstance(changes, dict), f"the record {name} is not one")
        plain = not kernel or (is_inner_name(kernel) and "/" not in kernel)
        _need(plain, f"the record {name} names {kernel!r:.80}, outside the folder of records")


def _check_language(manifest: Manifest) -> None:
    model = manifest.model
    _need(model.layers or model.recurrent, "the model has no layers")
    _need(manifest.check_error is not None, "it has no check_error")
    _need(model.page_size == _PAGE_TOKENS, f"page_size is {model.page_size}, and not {_PAGE_TOKENS}")
    _need_one_of(model.kv_dtype, _KV_DTYPES, "kv_dtype")
    for rule in manifest.keep:
        _need_one_of(rule.rpartition("=")[2], FORMATS, "a rule's format")
    rows = model.input_vocab_size
    cut = {part.start + part.rows for weight in manifest.weights for part in weight.parts if part.start}
    has_table = rows in cut or any(rows in weight.shape for weight in manifest.weights)
    _need(has_table, f"input_vocab_size is {rows}, and no weight has that many rows")
    _need(model.vocab_size <= rows, f"vocab_size is over input_vocab_size, which is {rows}")
    ends = manifest.text.end_token_ids
    _need(all(0 <= token < model.vocab_size for token in ends), "an end token is outside the vocabulary")
    for library in manifest.libraries:
        _check_state(manifest, library)


def _check_state(manifest: Manifest, library: Library) -> None:
    model = manifest.model
    head = model.draft_head if library.requires.device == "cpu" else None
    own_layers = (*model.layers, *(head.layers if head else ()))
    wider, pages = dict(manifest.rounding.wider_pages if manifest.rounding else ()), Counter[ArrayType]()
    for index, layer in enumerate((*own_layers, *model.cross_layers)):
        _need_one_of(dtype := wider.get(index, model.kv_dtype), _KV_DTYPES, "a KV dtype")
        dtype = "int8" if dtype == "e4m3" else dtype  # the pool's own
        width = layer.head_dim + (_KV_SCALE_BYTES if dtype == "int8" else 0)
        vectors = layer.kv_heads * (1 if layer.latent_dim else 2)
        pages[ArrayType((vectors * model.page_size * width,), dtype)] += 1
    windows = sorted([layer.window for layer in own_layers] + [CROSS_WINDOW] * len(model.cross_layers))
    slots = tuple(ArrayType((math.prod(layer.state),), "float32") for layer in model.recurrent)
    paged, recurrent = library.pools[: len(windows)], library.pools[len(windows) :]
    _need(
        Counter(paged) == pages and recurrent == slots,
        f"the pools of {library.target} do not fit the layers",
    )
    own = {pool: group.window for group in library.paged for pool in group.pools}
    stated = [own.get(pool, CROSS_WINDOW) for pool in range(len(paged))]
    fits = sorted(stated) in (windows, [0] * len(windows)) and library.state == state_groups(
        stated, len(slots)
    )
    _need(fits, f"the state groups of {library.target} are not the layers' windows")
    takes = partial(
        decoder_entry_points,
        lengths=bool(model.length_rule),
        slots=bool(slots),
        scratch=bool(library.step),
        draft_head=bool(head),
        media=bool(model.media_width) and not model.max_source,
        rotary=bool(model.rotary_axes),
        ends=bool(model.two_way),
        cross=bool(model.max_source),
    )
    crosses = bool(model.cross_layers)
    _need(crosses == bool(model.max_source and model.media_width), "max_source does not fit the layers")
    _need_entry_points(library, takes(deterministic=False), takes(deterministic=True))


def _check_tensors(info: TensorInfo, libraries: Iterable[Library]) -> None:
    _need(info.outputs, "the model has no outputs")
    _need_distinct((spec.name for spec in info.inputs), "inputs")
    for spec in (*info.inputs, *info.outputs):
        _need_one_of(spec.dtype, _DTYPES, f"the type of {spec.name}")
    for size in info.dimensions:
        _need(size.most is None or size.least <= size.most, f"the dimension {size.name} can have no size")
    if info.batched:
        shared = info.inputs and all(spec.shape and isinstance(spec.shape[0], str) for spec in info.inputs)
        _need(shared, "the model is batched, and its inputs have no dynamic first axis")
    for limits in info.indices:
        _need_one_of(limits.input, [spec.name for spec in info.inputs], "an index range's input")
    names = {size for spec in info.inputs for size in spec.shape if isinstance(size, str)}
    bounds = [bound for check in info.checks for bound in (check.least, check.most)]
    for term in (*info.conditions, *bounds, *(size for library in libraries for _, size in library.buffers)):
        _check_term(term, names, 0)
    for term in (size for library in libraries for _, size in library.packed_buffers):
        _check_term(term, {*names, PACKED_TOKENS}, 0)
    if info.encoder:
        _check_encoder(info.encoder, info)
    if info.classifier:
        shapes = [spec.shape[1:] for spec in info.outputs if spec.name == "logits"]
        fits = len(info.inputs) == 1 and shapes == [(len(info.classifier.labels),)]
        _need(fits, "the classifier has not one input, and one logit for each label")


def _check_term(term: int | str | Term, names: set[str], depth: int) -> None:
    _need(depth <= _DEEPEST_TERM, f"a condition is nested over {_DEEPEST_TERM} deep")
    if isinstance(term, str):
        _need(term in names, f"a condition names {term!r:.80}, which is no input's dimension")
    elif isinstance(term, Term):
        _need_one_of(term.op, OPERATORS, "a condition's operator")
        _check_term(term.left, names, depth + 1)
        _check_term(term.right, names, depth + 1)


def _check_encoder(encoder: EncoderInfo, info: TensorInfo) -> None:
    for mode in () if encoder.pooling in ("", "none") else encoder.pooling.split("+"):
        _need_one_of(mode, POOLING_MODES, "pooling")
    _need(encoder.dimensions is None or encoder.dimensions > 0, "the encoder keeps no dimensions")
    for activation in encoder.dense:
        _need_one_of(activation, ("tanh", "identity"), "a dense layer's activation")
    shape = next((spec.shape for spec in info.outputs if spec.name == encoder.output), ())
    fits = len(shape) == (2 if encoder.pooling == "none" else 3) and isinstance(shape[-1], int)
    _need(fits, f"the encoder's output {encoder.output!r:.80} is absent, or does not suit its pooling")
    takes_text = all(spec.name in _ENCODER_INPUTS and len(spec.shape) == 2 for spec in info.inputs)
    _need(info.inputs and takes_text and encoder.max_tokens > 0, "the encoder's inputs are not those of text")
    last = min((limits.most for limits in info.indices if limits.input == "input_ids"), default=2**31)
    _need(0 <= encoder.pad_id <= last, "pad_id is outside the vocabulary")


def _check_arrays(arrays: Iterable[ArrayType], owner: str) -> None:
    for array in arrays:
        _need_one_of(array.dtype, _DTYPES, f"the type of an array of {owner}")
        small = len(array.shape) <= _MOST_AXES and math.prod(filter(None, array.shape)) <= _MOST_ELEMENTS
        _need(small, f"an array of {owner} is impossibly large")


def _contents(array: ArrayType) -> tuple[int, str]:
    return math.prod(array.shape), array.dtype.replace("bfloat16", "uint16")  # as kernels read it


def _json_object(text: str, what: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise ValueError(f"{what} is not a JSON object") from error


def _need_one_of(value: str, allowed: Collection[str], what: str) -> None:
    if value not in allowed:
        raise ValueError(f"{what} is {value!r:.40}, and not one of {', '.join(sorted(allowed))}")


def _need_distinct(names: Iterable[str], what: str) -> None:
    for name, count in Counter(names).most_common(1):
        _need(count == 1, f"{count} {what} are named {name!r:.80}")


def _need(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)
