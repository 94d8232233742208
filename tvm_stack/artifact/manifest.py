"""manifest.json: all that an artifact holds, and what each of its libraries needs of a device."""

from typing import Annotated, Literal

import msgspec
from msgspec import UNSET, UnsetType

from tvm_stack.artifact.conditions import Term
from tvm_stack.artifact.entry_points import EntryPoints, StateGroup
from tvm_stack.artifact.modalities import Modality, tower_folder
from tvm_stack.artifact.tensors import TensorInfo
from tvm_stack.artifact.text import TextInfo
from tvm_stack.artifact.weights import Weight
from tvm_stack.formats import ArrayType, Count

MANIFEST_FILE = "manifest.json"
SIGNATURE_FILE = "manifest.sig"
GRAPH_FILE = "graph.json"  # the Relax module, before any target was chosen
ANSWERS_FILE = "selftest.json"
TENSOR_ANSWERS_FILE = "selftest.tensors"  # safetensors, under a name that no weight file has
REFERENCE_PREFIX = "reference_"  # of a library's host functions that the self-test compares kernels with
FORMAT_NAME = "tvmstack-artifact"
FORMAT_VERSION = 3
SLOT_PREFIX = "tvm_stack.slot."  # the VM calls a kernel that has variants by this and the kernel's name
ALL_REDUCE = "tvm_stack.all_reduce"  # a rank's library calls it as (term, ..., out)

Positive = Annotated[int, msgspec.Meta(gt=0, le=2**40)]
VariantLevel = Literal["none", "few", "many"]
HeadKind = Literal["mtp", "eagle", "eagle3"]


class Source(msgspec.Struct, frozen=True, omit_defaults=True):
    model: str  # a Hugging Face id, a path (see `origins.py`), or the class of a PyTorch module
    revision: str | None  # the Hub's commit
    lora: str | None = None  # the adapter that was merged, named in the same way
    lora_revision: str | None = None
    rope_scaling: str | None = None  # JSON that replaced the config's own
    trust_remote_code: bool = False  # a record only: it never gives leave to run the code again
    draft_head: str | None = None  # an EAGLE head, named in the same way; "none" if its own was declined


class AttentionLayer(msgspec.Struct, frozen=True):
    heads: Positive
    kv_heads: Positive
    head_dim: Positive
    window: Count  # 0 means the whole context
    latent_dim: Count = 0  # with one, a value is so many elements of its key, and is not stored


class RecurrentLayer(msgspec.Struct, frozen=True):
    op: str
    state: tuple[Positive, ...]  # the shape of one sequence's state, in f32


class LengthRule(msgspec.Struct, frozen=True):
    """How a model's RoPE depends on the length of the text, as with longrope and dynamic scaling."""

    threshold: Positive  # tokens; all texts up to this length are rotated alike
    gradual: bool  # each greater length has its own rotation; otherwise they share one
    recomputes: bool  # an answer that outgrows the threshold has all its keys and values computed again


class DraftHead(msgspec.Struct, frozen=True):
    """Layers that guess further tokens from the model's hidden states. Only a CPU library has them."""

    kind: HeadKind
    layers: tuple[AttentionLayer, ...]
    shortlist: Positive  # `draft_short` guesses among the token ids below this, which may be all


class ModelInfo(msgspec.Struct, frozen=True):
    model_type: str
    parameters: int
    vocab_size: Positive  # the width of the logits
    input_vocab_size: Positive  # token ids stay below this
    max_context: Positive
    page_size: Positive  # tokens
    kv_dtype: str
    layers: tuple[AttentionLayer, ...]
    length_rule: LengthRule | None = None  # with one, `layers` takes each token's text length after positions
    recurrent: tuple[RecurrentLayer, ...] = ()
    draft_head: DraftHead | None = None
    media_width: Count = 0  # of a tower's rows. Unless they are a source, `layers` takes `media`.
    rotary_axes: Count = 0  # of M-RoPE; with any, `layers` takes `rotary`
    two_way: tuple[Modality, ...] = ()  # adjacent rows of these see each other; `layers` then takes `ends`
    cross_layers: tuple[AttentionLayer, ...] = ()  # an encoder-decoder's, which attend to a source's rows
    max_source: Count = 0  # the most rows that a source may have


class Requirements(msgspec.Struct, frozen=True, omit_defaults=True):
    device: str  # cpu, cuda, rocm or vulkan
    system: str  # of the host, as `uname -s` prints it
    machine: str  # of the host, as `uname -m` prints it
    cpu_flags: tuple[str, ...] = ()
    cubins: tuple[int, ...] = ()  # compute capabilities
    ptx: int = 0
    cuda_version: int = 0  # of the compiler that made it, as 1000 * major + 10 * minor
    chip: str = ""  # the only one that can run it, such as gfx1100 or sm_90a
    features: tuple[str, ...] = ()  # for Vulkan, as its specification names them
    subgroup_size: int = 0  # the least; with a `matrix_shape`, the only one
    matrix_shape: tuple[int, ...] = ()  # M, N and K of cooperative f16 matrices with f32 sums
    threads: Count = 0  # of the largest block
    shared_bytes: Count = 0  # the most that a block takes
    glibc: Annotated[str, msgspec.Meta(max_length=40)] = ""  # the oldest that the library's runtime loads on


class Parameter(msgspec.Struct, frozen=True, omit_defaults=True):
    """A weight as one library takes it."""

    weight: str
    arrays: tuple[ArrayType, ...]
    pack: str | None = None  # the library's function that makes them from the stored arrays
    kernel: str | None = None  # a matmul or lookup that alone reads it. A GPU's library calls that by a slot.


class Quantizer(msgspec.Struct, frozen=True):
    """The function of a CPU's library that makes a matmul's int8 input from f32."""

    matmul: str
    function: str
    words: Positive  # in a row of its result


class KernelUsage(msgspec.Struct, frozen=True):
    """What one GPU kernel takes of one chip, as its compiler reported it."""

    name: str
    chip: int | str  # a compute capability, or a name such as gfx1100
    threads: int  # in a block
    registers: int | None  # of a thread; None, like the stack and spills, where the driver decides
    shared_bytes: int  # of a block
    local_bytes: int | None  # a thread's stack, with its spills
    spill_bytes: int | None  # stored
    tensor_cores: bool
    occupancy: float | None  # resident warps over the chip's most; None where that cannot be worked out


class Launches(msgspec.Struct, frozen=True):
    """The most kernels that a GPU library launches in decode, from the token ids to the logits."""

    layer: int | None  # None with recurrent layers, or one layer that cannot be told from the rest
    step: int
    # The same two for one sequence, with those of the library's variants that launch least.
    fewest_layer: int | None = None
    fewest_step: int | None = None


class ScratchBuffer(msgspec.Struct, frozen=True):
    """One buffer of a GPU library's scratch memory. It takes the largest of these three needs."""

    token_bytes: Count  # for each token of a step
    row_bytes: Count  # for each row of logits
    least_bytes: Count

    def size(self, tokens: int, rows: int) -> int:
        return max(self.token_bytes * tokens, self.row_bytes * rows, self.least_bytes)


class StepFunctions(msgspec.Struct, frozen=True):
    """A GPU library's functions around `layers` and `head`, which `compiler/step.py` adds."""

    workspace: tuple[ArrayType, ...]  # what `sample` needs for `max_head_rows` rows
    replayable: bool  # a step allocates nothing, so a recording of its launches stays valid
    scratch: tuple[ScratchBuffer, ...] = ()  # from format version 3 on; with none, `scratch` takes no sizes
    edits: bool = False  # it has the functions that edit and score logits, and accept guesses
    cuts: bool = False  # it has `step_cut`, for `typical_p`, `epsilon_cutoff` and `eta_cutoff`
    resumes: bool = False  # it has `step_resume`, for recurrent layers behind unjudged guesses


class Variants(msgspec.Struct, frozen=True):
    """Other forms of a library's matmul and attention kernels, among which each device chooses."""

    level: VariantLevel  # the build's --variants
    catalog: str  # the file that describes them, and the kernels that they stand for
    code: tuple[str, ...] = ()  # the files that hold them
    slots: tuple[str, ...] = ()  # the kernels that have any, or that loading may stand in for


class Library(msgspec.Struct, frozen=True):
    target: str  # the profile's name
    file: str
    requires: Requirements
    max_step_tokens: Positive  # the most tokens that `layers` takes
    max_head_rows: Positive  # the most rows that `head` takes
    scratch_bytes: Count  # the memory that the two need at those bounds
    pools: tuple[ArrayType, ...]  # one page of each attention, and then one slot of each recurrent layer
    parameters: tuple[Parameter, ...]  # in the order that the functions take them
    kernels: tuple[KernelUsage, ...] = ()
    launches: Launches | None = None
    step: StepFunctions | None = None
    runtime: str | None = None  # the file of its device's runtime, where TVM's wheel has none
    kernel_specs: tuple[tuple[str, str], ...] = ()  # for the self-test: each name, and its op as JSON or ""
    entry_points: EntryPoints = {}
    state: tuple[StateGroup, ...] = ()
    fingerprint: str = ""  # of the templates, the profile and the schedule that it was made from
    records: tuple[tuple[str, str], ...] = ()  # from `tvmstack tune`: each name, and the record as JSON
    variants: Variants | None = None  # from format version 3 on
    buffers: tuple[tuple[Count, int | str | Term], ...] = ()  # of a tensor model's run: a count, and bytes
    packed_buffers: tuple[tuple[Count, int | str | Term], ...] = ()  # of its run without padding
    quantizers: tuple[Quantizer, ...] = ()  # with these, a CPU can multiply for a GPU that is too small

    @property
    def paged(self) -> list[StateGroup]:
        return [group for group in self.state if group.kind == "paged"]

    @property
    def cross_pools(self) -> list[ArrayType]:
        return [self.pools[pool] for group in self.state if group.kind == "cross" for pool in group.pools]

    @property
    def page_pools(self) -> list[ArrayType]:
        return [self.pools[pool] for group in self.paged for pool in group.pools]

    @property
    def slot_pools(self) -> list[ArrayType]:
        return [self.pools[pool] for group in self.state if group.kind == "slots" for pool in group.pools]

    @property
    def files(self) -> list[str]:
        variants = [self.variants.catalog, *self.variants.code] if self.variants else []
        return [self.file, *filter(None, [self.runtime]), *variants]


class FileRecord(msgspec.Struct, frozen=True):
    size: Count  # bytes
    sha256: str  # in hexadecimal


class Calibration(msgspec.Struct, frozen=True):
    file: str  # the text's last name; it is never opened again. This and the hash are empty for a model's own
    sha256: str  # of the text, as UTF-8 with Unix line ends
    tokens: int  # how many were used
    token_limit: int  # how many were allowed
    unseen: tuple[str, ...] = ()  # matrices, and experts as NAME[INDEX], that none of them reached


class Rounding(msgspec.Struct, frozen=True):
    """What the build's formats lose on its sample text, as the mean KL divergence from the source in nats."""

    loss: float
    unmended_loss: float  # had the build changed nothing below
    rescaled: tuple[str, ...] = ()  # matrices that took over the scale of their input's outlier channels
    widened: dict[str, str] = {}  # matrices kept in a wider format than was asked, and that format
    wider_pages: tuple[tuple[int, str], ...] = ()  # likewise KV pages: an index of `model.layers`, a dtype

    @property
    def summary(self) -> str:
        counts = {
            "matrices rescaled": len(self.rescaled),
            "matrices widened": len(self.widened),
            "layers with wider KV pages": len(self.wider_pages),
        }
        mends = ", ".join(f"{what}: {count}" for what, count in counts.items() if count)
        loss = f"KL {self.loss:.2g} from the source"
        return f"{loss} ({self.unmended_loss:.2g} unmended; {mends})" if mends else loss


class Rank(msgspec.Struct, frozen=True):
    """One device's part of a tensor-parallel model. Its own files are in `rank_folder`."""

    libraries: Annotated[tuple[Library, ...], msgspec.Meta(min_length=1)]
    weights: tuple[Weight, ...]  # its parts, and the weights that all ranks hold whole
    layers: tuple[AttentionLayer, ...]


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: str = FORMAT_NAME
    format_version: int = FORMAT_VERSION
    tvmstack_version: str
    tvm_version: str
    name: str
    source: Source
    quant: str  # the weights' chief format
    libraries: Annotated[tuple[Library, ...], msgspec.Meta(min_length=1)]
    weights: tuple[Weight, ...]
    files: dict[str, FileRecord]  # every file but the manifest and its signature

    check_error: float | None  # the graph's largest error against its source; None if it could not be checked
    # What the entry points mean. A model has one of these two, which `model` and `tensors` give.
    language: ModelInfo | UnsetType = msgspec.field(default=UNSET, name="model")
    signature: TensorInfo | UnsetType = msgspec.field(default=UNSET, name="tensors")
    text: TextInfo = TextInfo()
    kept_formats: bool = False  # each weight's format came from a quantized source; `quant` is the commonest
    requantized: tuple[str, ...] = ()  # tensors of a quantized source whose values were rounded again
    keep: tuple[str, ...] = ()  # the build's rules, as PATTERN=FORMAT
    size_budget: Count | None = None  # bytes
    calibration: Calibration | None = None
    rounding: Rounding | None = None  # None in an artifact from before builds measured it
    ranks: tuple[Rank, ...] = ()  # with any, `weights` describes the whole model, and `libraries` is rank 0's
    # Tensor models that encode inputs for the decoder. Their files are in `tower_folder`, and listed above.
    towers: "dict[Modality, Manifest]" = {}
    modality: Modality | UnsetType = UNSET  # only `of_tower` sets it

    @property
    def generates(self) -> bool:
        """Whether it is a language model."""
        return self.language is not UNSET

    @property
    def model(self) -> ModelInfo:
        assert self.language is not UNSET
        return self.language

    @property
    def tensors(self) -> TensorInfo:
        assert self.signature is not UNSET
        return self.signature

    @property
    def own_files(self) -> dict[str, FileRecord]:
        """All but its towers' files."""
        towers = tuple(f"{tower_folder(modality)}/" for modality in self.towers)
        return {name: record for name, record in self.files.items() if not name.startswith(towers)}

    @property
    def weight_files(self) -> list[str]:
        return [name for name in self.own_files if name.endswith(".safetensors")]

    @property
    def parts(self) -> list["Manifest"]:
        """One manifest for each device that it runs on."""
        return [self.of_rank(index) for index in range(len(self.ranks))] or [self]

    def of_rank(self, index: int) -> "Manifest":
        """Gives a manifest that describes that rank's part as if it were a whole artifact."""
        rank = self.ranks[index]
        others = tuple(f"{rank_folder(other)}/" for other in range(len(self.ranks)) if other != index)
        return msgspec.structs.replace(
            self,
            libraries=rank.libraries,
            weights=rank.weights,
            language=msgspec.structs.replace(self.model, layers=rank.layers),
            files={name: record for name, record in self.files.items() if not name.startswith(others)},
            ranks=(),
        )

    def of_tower(self, modality: Modality) -> "Manifest":
        """Gives a manifest that describes that tower's folder as if it were a whole artifact."""
        start = f"{tower_folder(modality)}/"
        files = {name.removeprefix(start): x for name, x in self.files.items() if name.startswith(start)}
        return msgspec.structs.replace(self.towers[modality], files=files, modality=modality)


def rank_folder(index: int) -> str:
    return f"rank-{index}"
