"""One kernel of optimized AMDGPU LLVM IR, as IR for the host.

Arithmetic and control flow stay as they are. Each memory access and each `llvm.amdgcn` intrinsic becomes a
call into native/amdgpu*.cc, which takes values in slots on the thread's stack.
"""

import itertools
import math
import re

SHARED_BASE = 1 << 62  # DEVICE, in native/kernel.h
_SLOT_BYTES, _SLOTS, _WIDEST_VALUE = 64, 8, 1024
_SHARED, _CONSTANT = "3", "4"  # address spaces
_TYPE = r"(?:<\d+ x \w+>|\w+)"
_SPACE = re.compile(r",? addrspace\((\d)\)")
_NOISE = re.compile(
    r", ![\w.]+ !\d+| #\d+|\b(?:tail|noundef|nonnull|immarg|signext|zeroext) |\b(?:range|nofpclass)\([^)]*\) "
)
_IGNORED = re.compile(r"\s*(?:fence |call void @llvm\.(?:assume|lifetime|experimental\.noalias))")
_LOAD = re.compile(rf"  (%\S+) = load (?:volatile )?({_TYPE}), (ptr .*), align (\d+)")
_STORE = re.compile(rf"  store (?:volatile )?({_TYPE}) (.*), align (\d+)")
_ATOMIC_ADD = re.compile(r"  (%\S+) = atomicrmw add (ptr .*), (i32 \S+) syncscope.*")
_CALL = re.compile(rf"  (?:(%\S+) = )?call (?:\w+ )*?({_TYPE}) @([\w.]+)\((.*)\)")
_DIVISION = re.compile(r"  %\S+ = [su](?:div|rem) (?:exact )?(i\d+) \S+, (%\S+)")
# Any other instruction might touch memory behind the emulator's back.
_PLAIN = re.compile(
    r"(?:  %\S+ = (?:f?(?:add|sub|mul)|[if]cmp|[suf](?:div|rem)|fneg|shl|[la]shr|and|x?or|select|phi"
    r"|freeze|alloca|getelementptr|(?:fp)?trunc|(?:[sz]|fp)ext|fpto[su]i|[su]itofp|bitcast|ptrtoint|inttoptr"
    r"|shufflevector|(?:extract|insert)(?:element|value))|  (?:br|ret|switch|unreachable))\b"
    r"|    i\d+ |  \]|\S+:|$"
)
_PURE_INTRINSIC = re.compile(
    r"llvm\.(?:[su](?:min|max)|abs|fabs|f(?:ma|muladd)|(?:min|max)(?:num|imum|imumnum)|sqrt|exp2?|log(?:2|10)?"
    r"|pow|sin|cos|floor|ceil|trunc|round|roundeven|rint|nearbyint|copysign|ldexp|is\.fpclass|ct(?:pop|lz|tz)"
    r"|bswap|bitreverse|fsh[lr]|[su](?:add|sub)\.sat|[su]cmp|fpto[su]i\.sat|vector\.reduce)\."
)


def size_of(kind):
    scalar = re.search(r"(\w+)[]>]*$", kind)[1]
    size = {"half": 2, "bfloat": 2, "float": 4, "double": 8, "ptr": 8}.get(scalar) or -(-int(scalar[1:]) // 8)
    return size * math.prod(map(int, re.findall(r"(\d+) x", kind)))


def translate(ir, metadata, is_emulated):
    """`metadata` is the kernel's in the code object. `is_emulated` takes the name of a C function."""
    name = metadata[".name"]
    kernel = re.search(rf"^define .* @{re.escape(name)}\((.*)\).*\{{\n((?s:.*?))^\}}", ir, re.M)
    body, constants, shared_bytes = _place_globals(ir, _NOISE.sub("", kernel[2]))
    params = [(words[0], words[-1]) for words in map(str.split, _operands(_SPACE.sub("", kernel[1])))]
    sizes = [arg[".size"] for arg in metadata.get(".args", []) if not arg[".value_kind"].startswith("hidden")]
    if sizes != [size_of(kind) for kind, _ in params]:
        raise ValueError(f"the IR of {name} is not that of the code object")

    rewriter = _Rewriter(is_emulated)
    lines = [new for line in body.splitlines() for new in rewriter.rewrite(line)]
    start = [f"  %emu.0 = alloca [{_WIDEST_VALUE} x i8], align {_SLOT_BYTES}"]
    start += [f"  %emu.{i} = getelementptr i8, ptr %emu.0, i32 {i * _SLOT_BYTES}" for i in range(1, _SLOTS)]
    at = int(bool(re.match(r"\S+:", lines[0])))  # after the entry block's label
    lines[at:at] = start
    numbers = (
        metadata[".wavefront_size"],
        shared_bytes,
        metadata[".max_flat_workgroup_size"],
        len(sizes),
        *sizes,
    )
    return "\n".join(
        [
            *constants,
            *sorted(rewriter.declarations),
            f"define internal void @emulated({', '.join(map(' '.join, params))}) uwtable {{",
            *lines,
            "}",
            "define void @emulated_entry(ptr %params) uwtable {",
            *(
                f"  %p{i} = getelementptr i64, ptr %params, i32 {i}\n  %v{i} = load {kind}, ptr %p{i}"
                for i, (kind, _) in enumerate(params)
            ),
            f"  call void @emulated({', '.join(f'{kind} %v{i}' for i, (kind, _) in enumerate(params))})",
            "  ret void\n}",
            f"@emulated_description = constant [{len(numbers)} x i32] [{_integers(*numbers)}]",
        ]
    )


def _integers(*values):
    return ", ".join(f"i32 {value}" for value in values)


def _place_globals(ir, body):
    """Shared arrays become addresses, with any dynamic one last. Constant tables stay."""
    used, constants, arrays = set(re.findall(r"@[\w.$]+", body)), [], []
    for symbol, space, rest in re.findall(r"^(@[\w.$]+) = .*?addrspace\((\d)\) (.*)", ir, re.M):
        if symbol not in used:
            continue
        if space == _CONSTANT:
            constants.append(f"{symbol} = private {rest}")
        elif space == _SHARED:
            kind = re.match(rf"global (\[.*\]|{_TYPE})", rest)[1]
            stated = re.search(r", align (\d+)", rest)
            align = int(stated[1]) if stated else size_of(re.sub(r"\[\d+ x |\]", "", kind))
            arrays.append((not size_of(kind), symbol, size_of(kind), align))
        else:
            raise NotImplementedError(f"the global variable {symbol} is not emulated")
    places, end = {}, 0
    for _, symbol, size, align in sorted(arrays):
        offset = -(-end // align) * align
        places[symbol], end = f"inttoptr (i64 {SHARED_BASE + offset} to ptr)", offset + size
    return re.sub(r"@[\w.$]+", lambda found: places.get(found[0], found[0]), body), constants, end


def _operands(text):
    """Split at the commas outside brackets."""
    parts, depth, start = [], 0, 0
    for mark in re.finditer(r"[(<\[\])>,]", text):
        depth += (mark[0] in "(<[") - (mark[0] in ")>]")
        if mark[0] == "," and not depth:
            parts.append(text[start : mark.start()].strip())
            start = mark.end()
    return [*parts, text[start:].strip()] if text else []


class _Rewriter:
    def __init__(self, is_emulated):
        self._is_emulated, self._sites = is_emulated, itertools.count(1)
        self.declarations = {
            "declare void @amdgpu_load(ptr, ptr, i32, i32, i32)",
            "declare void @amdgpu_store(ptr, ptr, i32, i32, i32)",
            "declare i32 @amdgpu_atomic_add(ptr, i32, i32)",
            "declare void @amdgpu_check_divisor(i32)",
        }

    def rewrite(self, line):
        if _IGNORED.match(line):
            return []
        spaces = _SPACE.findall(line)
        line = _SPACE.sub("", line).replace("addrspacecast", "bitcast") if spaces else line
        shared = int(_SHARED in spaces)
        if load := _LOAD.fullmatch(line):
            result, kind, address, align = load.groups()
            if _CONSTANT in spaces:
                return [line]
            access = self._access("load", kind, address, align, shared)
            return [access, f"  {result} = load {kind}, ptr %emu.0, align 16"]
        if store := _STORE.fullmatch(line):
            kind, (value, address) = store[1], _operands(store[2])
            return [
                f"  store {kind} {value}, ptr %emu.0, align 16",
                self._access("store", kind, address, store[3], shared),
            ]
        if add := _ATOMIC_ADD.fullmatch(line):
            return [f"  {add[1]} = call i32 @amdgpu_atomic_add({add[2]}, {add[3]}, i32 {shared})"]
        if call := _CALL.fullmatch(line):
            return [line] if _PURE_INTRINSIC.match(call[3]) else self._intrinsic(*call.groups())
        if division := _DIVISION.fullmatch(line):
            zero = f"%emu.zero{next(self._sites)}"
            return [
                f"  {zero} = icmp eq {division[1]} {division[2]}, 0",
                f"  {zero}.wide = zext i1 {zero} to i32",
                f"  call void @amdgpu_check_divisor(i32 {zero}.wide)",
                line,
            ]
        if not _PLAIN.match(line):
            raise NotImplementedError(f"unknown LLVM instruction {line.strip()}")
        return [line]

    @staticmethod
    def _access(verb, kind, address, align, shared):
        if size_of(kind) > _WIDEST_VALUE or kind.endswith(" i1>"):
            raise NotImplementedError(f"a {verb} of {kind} is not emulated")
        return f"  call void @amdgpu_{verb}(ptr %emu.0, {address}, {_integers(size_of(kind), align, shared)})"

    def _intrinsic(self, result, kind, name, operands):
        function = name.removeprefix("llvm.").replace(".", "_")
        if not name.startswith("llvm.amdgcn.") or not self._is_emulated(function):
            raise NotImplementedError(f"unknown intrinsic {name}")
        self.declarations.add(f"declare void @{function}(ptr, i32)")
        lines = [f"  store {value}, ptr %emu.{i}, align 16" for i, value in enumerate(_operands(operands), 1)]
        lines.append(f"  call void @{function}(ptr %emu.0, i32 {next(self._sites)})")
        return [*lines, f"  {result} = load {kind}, ptr %emu.0, align 16"] if result else lines
