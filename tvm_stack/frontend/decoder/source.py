"""The model's own Transformers code, with its weights left on disk."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray

from tvm_stack.artifact.modalities import Modality
from tvm_stack.artifact.weights import Part, Weight
from tvm_stack.checkpoints.checkpoint import FLOAT_TYPES, LazyTensor
from tvm_stack.checkpoints.draft_heads import mtp_tensors
from tvm_stack.checkpoints.hub import Location
from tvm_stack.checkpoints.reading import config_fields, make_config, module_tensors
from tvm_stack.errors import SourceError, UnsupportedModelError, first_line
from tvm_stack.frontend.decoder.classes import auto_class, language_modules, optional_towers, text_generator
from tvm_stack.frontend.decoder.rope_scaling import apply_rope_scaling
from tvm_stack.frontend.decoder.rotary import Rotary
from tvm_stack.frontend.decoder.rows import RowReading
from tvm_stack.frontend.decoder.streaming import streamed_weights


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    # None shows a progress bar only on a terminal.
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, named: bar(*args, **{"disable": None} | named)
    )
    try:
        yield
    finally:
        transformers.logging.set_verbosity(level)
        transformers.logging.set_tqdm_hook(hook)


class SourceModel:
    """Each parameter of `module` is a single NaN, expanded to its shape; `tensors` has the real ones."""

    rows: RowReading | None = None  # with one, it is traced to read towers' rows too
    state_widths: tuple[int, ...] = ()  # of the floats that `outputs` takes for each token
    modality: Modality | None = None  # of an encoder-decoder's source

    def __init__(self, location: Location, weights: bool = True) -> None:
        """Without `weights` it can be traced, but not run, and nothing is downloaded."""
        self.location = location
        self.config = _read_config(location)
        self.max_context = apply_rope_scaling(self.config, location.options.rope_scaling)
        self.module = weightless(self.config, location.options.trust_remote_code)
        self.rotary = Rotary(self.module, self.max_context)
        stored = module_tensors(location, self.module) if weights else {}
        self.tensors = self._bind_parameters(stored)
        self._load_buffers(stored)
        language = language_modules(self.module)
        inside = {id(value) for part in language for value in part.parameters()}
        # The names of the parameters that text needs. A trace adds those that a wrapper itself applies to it.
        self.text_parameters = {name for name, value in self.module.named_parameters() if id(value) in inside}
        known = self.module.state_dict()
        spare = {name: tensor for name, tensor in stored.items() if name not in known}
        self.mtp_tensors = mtp_tensors(spare, getattr(self.config.get_text_config(), "num_hidden_layers", 0))
        scopes = tuple(name and f"{name}." for name, part in self.module.named_modules() if part in language)
        ignored = [*(getattr(self.module, "_keys_to_ignore_on_load_unexpected", None) or []), "inv_freq$"]
        self.unused = [
            tensor.key
            for name, tensor in spare.items()
            if name.startswith(scopes) and name not in self.mtp_tensors
            if not any(re.search(x, name) for x in ignored)
        ]

    @property
    def parameter_count(self) -> int:
        return sum(x.numel() for name, x in self.module.named_parameters() if name in self.text_parameters)

    @property
    def input_vocab_size(self) -> int:
        return len(self.module.get_input_embeddings().weight)

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        """By their names in `tensors`."""
        return self.module.named_parameters()

    def outputs(self, tokens: torch.Tensor, states: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """What is traced: the logits [tokens, vocabulary] of one sequence."""
        # The model numbers the tokens itself, since some start at an offset and some ignore `position_ids`.
        # Without a padding mask, Transformers would look for packed sequences in those numbers.
        padding = torch.ones_like(tokens[None])
        return [self.module(input_ids=tokens[None], attention_mask=padding, use_cache=False).logits[0]]

    def slices(self, weight: Weight) -> Iterator[NDArray[np.float32]]:
        for part in weight.parts:
            yield from self.part_slices(self.tensor_of(part), part, weight)

    def tensor_of(self, part: Part) -> LazyTensor:
        tensor = self.tensors[part.source]
        return tensor.heads(part.head_rows) if part.head_rows else tensor

    @staticmethod
    def part_slices(tensor: LazyTensor, part: Part, weight: Weight) -> Iterator[NDArray[np.float32]]:
        """A tensor with one more axis than the weight holds experts or heads, whose rows lie end to end."""
        slices = tensor.regrouped_slices if part.regrouped else tensor.slices
        return slices(part.transposed, flat=len(tensor.shape) > len(weight.shape))

    def logits(
        self, tokens: NDArray[np.int32], weight_scale: float = 1.0, lengths: Sequence[int] | None = None
    ) -> NDArray[np.float32]:
        """What Transformers gives for [sequences, length] tokens, with one weight in memory at a time.

        With `lengths`, each sequence is the start of a text that long, which matters to some kinds of RoPE.
        """
        with self.running(weight_scale), self.rotary.in_texts_of(lengths):
            return self.call(torch.from_numpy(tokens).long()).numpy()

    def call(self, tokens: torch.Tensor) -> torch.Tensor:
        """The module's logits for [sequences, length] tokens. The caller supplies its weights."""
        return self.module(input_ids=tokens, use_cache=False).logits

    def encoded(self, tokens: NDArray[np.int32]) -> NDArray[np.float32] | None:
        """For an encoder-decoder, the rows that `logits` attends to: [sequences, rows, width]."""
        return None

    @contextlib.contextmanager
    def running(self, weight_scale: float = 1.0) -> Iterator[None]:
        """Within it, `module` computes with the real weights."""
        self.module.set_attn_implementation("eager")
        self.module.set_experts_implementation("eager")  # the one that reads an expert at a time
        stored = {id(x): self.tensors[name] for name, x in self.named_parameters() if name in self.tensors}
        with torch.no_grad(), streamed_weights(stored, weight_scale):
            yield

    def _bind_parameters(self, stored: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        aliases: dict[torch.nn.Parameter, list[str]] = {}
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            aliases.setdefault(parameter, []).append(name)
        bound = {}
        for parameter, names in aliases.items():
            present = [name for name in names if name in stored]
            for name in present:
                _check_tensor(stored[name], parameter)
            shared = _placeholder(parameter.shape)
            for name in names:
                # Like Transformers, keep tied tensors apart where the checkpoint gives them different values.
                differs = name in present[1:] and not _same_values(stored[name], stored[present[0]])
                owner, _, attribute = name.rpartition(".")
                setattr(
                    self.module.get_submodule(owner),
                    attribute,
                    _placeholder(parameter.shape) if differs else shared,
                )
                if present:
                    bound[name] = stored[name if differs else present[0]]
        return bound

    def require_tensors(self) -> None:
        absent = self.text_parameters - self.tensors.keys()
        if missing := [name for name, _ in self.module.named_parameters() if name in absent]:
            more = f" and {len(missing) - 4} more" if len(missing) > 4 else ""
            raise SourceError(
                f"The checkpoint {self.location.source.model} lacks the tensor "
                f"{', '.join(missing[:4])}{more}, which {type(self.module).__name__} needs. "
                "Check that config.json belongs with these weights."
            )

    def _load_buffers(self, stored: dict[str, LazyTensor]) -> None:
        persistent = self.module.state_dict()
        for name, buffer in self.module.named_buffers():
            if name in persistent and name in stored and stored[name].shape == tuple(buffer.shape):
                buffer.copy_(stored[name].read())


def _read_config(location: Location) -> Any:
    config = make_config(location, config_fields(location))
    kind, model = config.model_type, location.source.model
    if not auto_class(config, location.options.trust_remote_code):
        if config.is_encoder_decoder:
            raise UnsupportedModelError(
                f"{model} ({kind}) is an encoder-decoder that does not write text. "
                "`--task tensor` builds one forward pass."
            )
        raise UnsupportedModelError(
            f"{model} ({kind}) is not a causal language model, nor does it wrap one. Only those build."
        )
    return config


def weightless(config: Any, trust_remote_code: bool = False) -> Any:
    """Buffers, such as RoPE's frequencies, keep their real values."""

    def to_meta(_module: Any, _name: str, parameter: Any) -> Any:
        return (
            parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        )

    try:
        with (
            torch.nn.modules.module.register_module_parameter_registration_hook(to_meta),
            optional_towers(config),
        ):
            model = auto_class(config, trust_remote_code).from_config(
                config, dtype=torch.float32, attn_implementation="eager", trust_remote_code=trust_remote_code
            )
        return text_generator(model).eval()
    except Exception as error:  # the model's own code
        raise UnsupportedModelError(
            f"Transformers cannot make a {config.model_type} model from this config.json "
            f"({_unknown_value(config, error) or f'{type(error).__name__}: {first_line(error)}'})."
        ) from error


def _unknown_value(config: Any, error: Exception) -> str | None:
    """A name that is missing from one of Transformers' tables gives a KeyError that names no field."""
    if not (isinstance(error, KeyError) and error.args and isinstance(error.args[0], str)):
        return None
    fields = config.get_text_config().to_dict()
    fields |= fields.get("rope_parameters") or {}
    names = [name for name, value in fields.items() if value == error.args[0]]
    return f"it does not know the {names[0]} {error.args[0]!r}" if names else None


def _placeholder(shape: torch.Size) -> torch.nn.Parameter:
    return torch.nn.Parameter(torch.full((), torch.nan).expand(shape), requires_grad=False)


def _same_values(first: LazyTensor, second: LazyTensor) -> bool:
    return first is second or all(map(np.array_equal, first.slices(), second.slices()))


def _check_tensor(tensor: LazyTensor, parameter: torch.nn.Parameter) -> None:
    if tensor.shape != tuple(parameter.shape):
        raise SourceError(
            f"The tensor {tensor.key} in {tensor.file} has the shape {list(tensor.shape)}, but config.json "
            f"implies {list(parameter.shape)}. Check that the two belong together."
        )
    if tensor.dtype not in FLOAT_TYPES:
        raise UnsupportedModelError(
            f"The tensor {tensor.key} in {tensor.file} is stored as {tensor.dtype}. "
            "Build from the model's f16, bf16 or f32 checkpoint."
        )
