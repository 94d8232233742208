"""A PTX module as threaded code: each kernel is a table of steps, and a step is a handler and its operands.

A handler is a small C function that serves every statement of one form, in every kernel. So the C compiler's
work does not grow with the size or the number of kernels.
"""

import functools
import hashlib
import math
import re

from tools.emulator import hopper
from tools.emulator.instructions import RESUME, to_c, vector

STATEMENT = re.compile(r"\s*([{}]|[$\w]+:(?!:)|[^;]+;)")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*?)(?:<(\d+)>)?", re.S)
VARIABLE = re.compile(r"\.(shared|local) \.align (\d+) \.[usbf](\d+) ([$\w]+)(?:\[(\d+)\])?")
DYNAMIC = re.compile(r"\.extern \.shared \.align (\d+) .* (\w+)\[\];")
TOKEN = re.compile(r"(?<!\w)-?\d[\w.]*|[%$\w.]+")
WORD = "@"  # in C, stands for the next of the step's words
PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[usbf](\d+)[^,]*? (\w+)(?:\[(\d+)\])?\s*(?:,|$)")
SHARED = f"(((u64)t->rank<<RANK_SHIFT)+{WORD})"
SPECIAL = {
    name: (expression, None)
    for name, expression in {
        "_": "_",
        "%laneid": "t->laneid",
        **{
            f"%{name}.{axis}": f"t->{name}[{index}]"
            for name in ("tid", "ntid", "ctaid", "nctaid")
            for index, axis in enumerate("xyz")
        },
        **hopper.SPECIAL,
    }.items()
}


def translate(ptx):
    """Returns the module's C, and the C of the handlers that it needs, by name."""
    ptx = re.sub(r"//.*", "", ptx)
    dynamic = {name: int(alignment) for alignment, name in DYNAMIC.findall(ptx)}
    tables = dict(re.findall(r"\.(?:global|const) .* \.b8 (\w+)\[\d+\] = (.*);", ptx))  # sinf has one
    source, handlers = '#include "kernel.h"\n', {}
    for chunk in re.split(r"^(?:\.visible )?\.entry ", ptx, flags=re.M)[1:]:
        name, *parts = re.match(r"(\w+)\((.*?)\)(.*?)\{(.*)\}", chunk, re.S).groups()
        source += Kernel(name, dynamic, tables, handlers).to_c(*parts)
    return source, handlers


@functools.cache
def _handlers(opcode, operands):
    """One handler, or more for an instruction that waits. Their words are the site and then the operands'."""
    first, *rest = operands.split(WORD)
    numbered = first + "".join(f"s[{i}]{text}" for i, text in enumerate(rest, 2))
    body = to_c(opcode, [x.strip() for x in re.findall(r"\s*(\{[^}]*\}|[^,]+)", numbered)])
    handlers = {}
    for part in body.split(RESUME):
        text = f"(const u64* s,u64* r,Thread* t){{const u64* next=s+{len(rest) + 2};{part}return next;}}\n"
        name = "handler_" + hashlib.sha256(text.encode()).hexdigest()[:16]
        handlers[name] = f"const u64* {name}{text}"
    return handlers


class Kernel:
    def __init__(self, name, dynamic, tables, handlers):
        self.name, self.dynamic, self.tables, self.handlers = name, dynamic, tables, handlers
        # PTX's names, each as a C expression and the word in it.
        self.symbols = SPECIAL | dict.fromkeys(dynamic, (SHARED, self._label("dynamic")))
        self.declared = {}  # registers, and their types
        self.labels = set()  # those passed so far
        self.register_count = self.shared_bytes = self.local_bytes = 0
        self.lines = []  # of assembly, which is much quicker to compile than an array in C

    def to_c(self, signature, directives, body):
        sizes = self._parameters(signature)
        start = [text for name in self.tables if name in body for text in self._table(name)]
        statements = _unscoped([text.rstrip(";") for text in [*start, *STATEMENT.findall(body), "ret"]])
        self.symbols |= {
            text[:-1]: (WORD, self._label(text[:-1])) for text in statements if text.endswith(":")
        }
        self.operands = hopper.Operands(body)
        for site, text in enumerate(statements, 1):
            self._statement(text, site)
        alignment = max([16, *(n for array, n in self.dynamic.items() if array in body)])
        local, shared = _align(self.local_bytes, 16), _align(self.shared_bytes, alignment)
        frame = _align(local + 8 * self.register_count + 1, 16)
        threads, cluster = _directive(directives, "maxntid"), _directive(directives, "reqnctapercluster")
        registers = _directive(directives, "maxnreg") or hopper.first_registers(
            threads, _directive(directives, "minnctapersm")
        )
        steps, dynamic = f"steps_{self.name}", f".set {self._label('dynamic')},{shared}"
        assembly = ";".join([".pushsection .data", ".balign 8", dynamic, f"{steps}:", *self.lines])
        return (
            f'asm("{assembly};.popsection");\nextern const u64 {steps}[];\n'
            f'const Kernel kernel_{self.name}={{{steps},"{self.name}",{local},{frame},{shared},'
            f"{threads or 1024},{len(sizes)},{{{','.join(map(str, sizes))}}},{registers},{cluster}}};\n"
        )

    def _parameters(self, signature):
        """Lays them out as `Parameters` does in launch.cc, and returns their sizes."""
        sizes, end = [], 0
        for bits, name, count in PARAMETER.findall(signature.strip()):
            sizes.append(int(bits) // 8 * int(count or 1))
            start = _align(end, 64 if sizes[-1] > 8 else 8)
            self.symbols[name], end = (f"((u64)t->params+{WORD})", start), start + sizes[-1]
        return sizes

    def _label(self, name):
        return f".L{self.name}.{name}"

    def _table(self, name):
        """Each thread has a copy in its local memory."""
        values = vector(self.tables[name])
        self._variable("local", 16, 8, name, _align(len(values), 16))
        data = bytes(map(int, values))
        words = {at: int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8)}
        return [f"st.local.u64 [{name}+{at}], {word}" for at, word in words.items()]

    def _variable(self, space, alignment, bits, name, count):
        size = int(bits) // 8 * int(count or 1)
        if space == "shared":
            start = _align(self.shared_bytes, int(alignment))
            self.symbols[name], self.shared_bytes = (SHARED, start), start + size
        else:
            start = _align(self.local_bytes, int(alignment))
            self.symbols[name], self.local_bytes = (f"((u64)t->frame+{WORD})", start), start + size

    def _statement(self, text, site):
        if text in "{}" or text.startswith(".pragma"):
            return
        if text.endswith(":"):
            self.labels.add(text[:-1])
            self.lines.append(self._label(text))
        elif match := REGISTERS.fullmatch(text):
            names = [f"{match[2]}{i}" for i in range(int(match[3]))] if match[3] else vector(match[2])
            self.declared.update(dict.fromkeys(names, match[1]))
        elif match := VARIABLE.fullmatch(text):
            self._variable(*match.groups())
        else:
            self._instruction(site, *INSTRUCTION.match(text).groups())

    def _instruction(self, site, negate, guard, opcode, operands):
        if opcode.startswith("cp.async") and self.declared.get(operands.split(",")[-1].strip()) == "pred":
            opcode += ".ignore_src"
        if guard:
            self.symbols["$skip"] = WORD, self._label(site)
            self._step(site, "jump_unless", f"{'~' * len(negate)}{guard},$skip")
        if operands in self.labels:
            self._step(site, "count_jump_back", "")
        for check in self.operands.checks(opcode, operands):
            self._step(site, *check)
        self._step(site, opcode, operands)
        if guard:
            self.lines.append(f"{self._label(site)}:")

    def _step(self, site, opcode, operands):
        words = [str(site)]

        def as_c(match):
            expression, word = self.symbols.get(match[0]) or self._token(match[0])
            if word is not None:
                words.append(str(word))
            return expression

        handlers = _handlers(opcode, TOKEN.sub(as_c, operands))
        self.handlers.update(handlers)
        self.lines += [f".quad {name},{','.join(words)}" for name in handlers]

    def _token(self, token):
        if token in self.declared:
            self.symbols[token] = f"(r[{WORD}])", self.register_count
            self.register_count += 1 + (token in self.operands.held)
            return self.symbols[token]
        try:
            return WORD, int(re.sub(r"^0[fFdD](?=\w{8})", "0x", token).removesuffix("U"), 0) % 2**64
        except ValueError:
            raise NotImplementedError(f"unknown PTX operand {token}") from None


def _unscoped(statements):
    """Gives each label in braces a name of its own, since inline assembly repeats them."""
    scopes, labels, result = [], {}, list(statements)
    for end, text in enumerate(statements):
        if text == "{":
            scopes.append(end)
        elif text.endswith(":") and scopes:
            labels.setdefault(scopes[-1], []).append(text[:-1])
        elif text == "}":
            start = scopes.pop()
            for label in labels.get(start, ()):
                name = re.compile(rf"(?<![%$\w.]){re.escape(label)}(?=:?$)")
                result[start:end] = [name.sub(f"{label}_in_{start}", line) for line in result[start:end]]
    return result


def _directive(directives, name):
    """The product of its numbers, or 0 if it is absent."""
    found = re.search(rf"\.{name} ([\d, ]+)", directives)
    return math.prod(map(int, found[1].split(","))) if found else 0


def _align(size, alignment):
    return size + -size % alignment
