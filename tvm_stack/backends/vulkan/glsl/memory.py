"""Arrays in global, shared and private memory. A vector access is aligned to its size, up to 16 bytes."""

from typing import Protocol

from tvm_stack.backends.vulkan.glsl.source import Source, Unsupported
from tvm_stack.backends.vulkan.glsl.values import WORD_BITS, Lanes, Type

QUAD_BITS = 128
BUFFER_FENCE = "memoryBarrierBuffer();"
_VIEWS = {8: "uint8_t", 16: "uint16_t", 32: "uint", 64: "uvec2", QUAD_BITS: "uvec4"}


class Memory(Protocol):
    """`first` is the index of the first lane, among elements of the lanes' type."""

    def read(self, first: str, of: Type) -> Lanes: ...

    def write(self, first: str, of: Type, lanes: Lanes) -> None: ...


def _scaled(index: str, bits: int, unit_bits: int) -> str:
    """Turns an index of elements into one of units. It forms no byte offset, which could overflow."""
    shift = unit_bits.bit_length() - bits.bit_length()
    if index.isdigit():
        return str(int(index) * bits // unit_bits)
    return index if shift == 0 else f"({index} >> {shift})" if shift > 0 else f"({index} << {-shift})"


def _range(first: str, count: int) -> list[str]:
    if first.isdigit():
        return [str(int(first) + i) for i in range(count)]
    return [f"{first} + {i}" if i else first for i in range(count)]


class Global:
    """A buffer, by its device address. Each size of access has its own view of it."""

    def __init__(self, source: Source, name: str) -> None:
        self._source, self.name = source, name
        self._view_bits: set[int] = set()
        self.written = False

    def declarations(self) -> list[str]:
        access = "restrict readonly "  # lets a driver move loads past stores
        if self.written:
            access = "coherent " if self._source.coherent else ""
        return [
            f"layout(buffer_reference, std430, buffer_reference_align = {bits // 8}) "
            f"{access}buffer {self.name}_by{bits} {{ {_VIEWS[bits]} at[]; }};"
            for bits in sorted(self._view_bits)
        ]

    def _places(self, first: str, of: Type) -> tuple[list[str], int]:
        bits = min(of.bits * of.lanes, QUAD_BITS)
        if bits not in _VIEWS or of.bits * of.lanes % bits:
            raise Unsupported(f"a vector of {of.lanes} lanes")
        self._view_bits.add(bits)
        indices = _range(_scaled(first, of.bits, bits), of.bits * of.lanes // bits)
        return [f"{self.name}_by{bits}(args.{self.name}).at[{index}]" for index in indices], bits

    def read(self, first: str, of: Type) -> Lanes:
        places, bits = self._places(first, of)
        if of.is_half and of.lanes == 1:  # such as a group's scale, which is often subnormal
            return [f"widen_f16(uint({places[0]}))"]
        if bits <= WORD_BITS:
            return of.unpack(places if bits == WORD_BITS else [f"uint({places[0]})"])
        vectors = [self._source.let(_VIEWS[bits], place) for place in places]
        return of.unpack([f"{vector}.{axis}" for vector in vectors for axis in "xyzw"[: bits // WORD_BITS]])

    def count(self, index: str, of: Type) -> str:
        """Adds one to a word, between fences, and gives what it held."""
        self.written = True
        (place,), _ = self._places(index, of)
        self._source.emit(BUFFER_FENCE)
        before = self._source.let("int", f"int(atomicAdd({place}, 1u))")
        self._source.emit(BUFFER_FENCE)
        return before

    def write(self, first: str, of: Type, lanes: Lanes) -> None:
        self.written, words = True, of.pack(lanes)
        places, bits = self._places(first, of)
        count = len(words) // len(places)
        for i, place in enumerate(places):
            self._source.emit(f"{place} = {_VIEWS[bits]}({', '.join(words[i * count : (i + 1) * count])});")


class Registers:
    """A private array with a lane in each element."""

    def __init__(self, source: Source, name: str, of: Type, size: int) -> None:
        self._source, self._name, self._single = source, name, size == 1
        source.emit(f"{of.kind} {name}{'' if self._single else [size]};")

    def read(self, first: str, of: Type) -> Lanes:
        return [self._name] if self._single else [f"{self._name}[{i}]" for i in _range(first, of.lanes)]

    def write(self, first: str, of: Type, lanes: Lanes) -> None:
        if of.lanes > 1:  # every lane is read before any is written
            lanes = [self._source.let(of.kind, lane) for lane in lanes]
        for place, lane in zip(self.read(first, of), lanes, strict=True):
            self._source.emit(f"{place} = {lane};")


class Packed:
    """A private array of narrow lanes. They stay in their words, and take fewer registers."""

    def __init__(self, source: Source, name: str, words: int) -> None:
        self._source, self.name, self._size = source, name, words
        self._allocate()

    def _allocate(self) -> None:
        self._source.emit(f"uint {self.name}[] = {{{', '.join(['0u'] * self._size)}}};")

    def _word(self, index: str) -> str:
        return f"{self.name}[{index}]"

    def _words(self, first: str, of: Type) -> list[str]:
        count = max(of.bits * of.lanes // WORD_BITS, 1)
        return [self._word(i) for i in _range(_scaled(first, of.bits, WORD_BITS), count)]

    def read(self, first: str, of: Type) -> Lanes:
        words = self._words(first, of)
        if of.bits * of.lanes >= WORD_BITS:
            return of.unpack(words)
        return [of.field(words[0], f"({i} & {WORD_BITS // of.bits - 1})") for i in _range(first, of.lanes)]

    def write(self, first: str, of: Type, lanes: Lanes) -> None:
        places, words = self._words(first, of), of.pack(lanes)
        if of.bits * of.lanes < WORD_BITS:
            offset = f"({first} & {WORD_BITS // of.bits - 1}) * {of.bits}"
            self._insert(places[0], words[0], f"{offset}, {of.bits * of.lanes}")
            return
        if len(words) > 1:
            words = [self._source.let("uint", word) for word in words]
        for place, word in zip(places, words, strict=True):
            self._source.emit(f"{place} = {word};")

    def _insert(self, word: str, bits: str, span: str) -> None:
        self._source.emit(f"{word} = bitfieldInsert({word}, {bits}, {span});")


class Shared(Packed):
    """Words in shared memory. If any access takes 16 bytes it is an array of quads, and so is aligned."""

    def _allocate(self) -> None:
        self._by_quads = False

    @property
    def bytes(self) -> int:
        return -(-self._size // 4) * 16

    def declarations(self) -> list[str]:
        name = self.name
        if not self._by_quads:
            return [f"shared uint {name}[{self._size}];", f"#define {name}_word(i) {name}[i]"]
        return [
            f"shared uvec4 {name}[{self.bytes // 16}];",
            f"#define {name}_word(i) {name}[(i) >> 2][(i) & 3]",
        ]

    def quad_index(self, first: str, of: Type) -> str:
        self._by_quads = True
        return _scaled(first, of.bits, QUAD_BITS)

    def _word(self, index: str) -> str:
        return f"{self.name}_word({index})"

    def read(self, first: str, of: Type) -> Lanes:
        if of.bits * of.lanes != QUAD_BITS:
            return super().read(first, of)
        quad = self._source.let("uvec4", f"{self.name}[{self.quad_index(first, of)}]")
        return of.unpack([f"{quad}.{axis}" for axis in "xyzw"])

    def write(self, first: str, of: Type, lanes: Lanes) -> None:
        if of.bits * of.lanes != QUAD_BITS:
            super().write(first, of, lanes)
        else:
            words = ", ".join(of.pack(lanes))
            self._source.emit(f"{self.name}[{self.quad_index(first, of)}] = uvec4({words});")

    def _insert(self, word: str, bits: str, span: str) -> None:
        """Another thread may be writing the rest of the word."""
        relaxed = "gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed"
        value = self._source.let("uint", f"bitfieldInsert(0u, {bits}, {span})")
        self._source.emit(f"atomicAnd({word}, bitfieldInsert(~0u, 0u, {span}), {relaxed});")
        self._source.emit(f"atomicOr({word}, {value}, {relaxed});")
