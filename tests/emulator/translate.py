"""A PTX module as C. A kernel becomes a function that returns wherever its thread has to wait."""

import re

from tests.emulator.instructions import to_c, vector

STATEMENT = re.compile(r"\s*([{}]|[$\w]+:(?!:)|[^;]+;)")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([\w.:]+)\s*(.*)", re.S)
VARIABLE = re.compile(r"\.(shared|local) \.align (\d+) \.[usbf](\d+) ([$\w]+)(?:\[(\d+)\])?")
SPECIAL = {"%laneid": "t->laneid"} | {
    f"%{name}.{axis}": f"t->{name}[{index}]"
    for name in ("tid", "ntid", "ctaid", "nctaid")
    for index, axis in enumerate("xyz")
}


def translate(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    dynamic = {name: int(n) for n, name in re.findall(r"\.extern \.shared \.align (\d+) .* (\w+)\[\];", ptx)}
    tables = dict(re.findall(r"\.(?:global|const) .* \.b8 (\w+)\[\d+\] = (.*);", ptx))  # sinf has one
    chunks = re.split(r"^(?:\.visible )?\.entry ", ptx, flags=re.M)[1:]
    entries = (re.match(r"(\w+)\((.*?)\)(.*?)\{(.*)\}", chunk, re.S).groups() for chunk in chunks)
    return '#include "instructions.h"\n' + "".join(Kernel(dynamic, tables).to_c(*entry) for entry in entries)


class Kernel:
    def __init__(self, dynamic, tables):
        self.dynamic, self.tables = dynamic, tables
        self.symbols = SPECIAL | dict.fromkeys(dynamic, "shared_bytes")  # PTX's names, as C expressions
        self.registers = {}  # those in use, and their places in the frame
        self.declared = {}  # registers, and their types
        self.labels = set()  # those passed so far
        self.shared_bytes = self.local_bytes = 0

    def to_c(self, name, signature, directives, body):
        params = re.findall(r"\.param \.[usbf](\d+)[^,]*? (\w+)\s*(?:,|$)", signature.strip())
        self.symbols |= {param: f"((u64)t->params+{8 * i})" for i, (_, param) in enumerate(params)}
        start = "".join(self._table(table, data) for table, data in self.tables.items() if table in body)
        lines = [self._statement(text.rstrip(";"), i) for i, text in enumerate(STATEMENT.findall(body), 1)]
        alignment = max([16, *(n for array, n in self.dynamic.items() if array in body)])
        local, shared = _align(self.local_bytes, 16), _align(self.shared_bytes, alignment)
        frame = _align(local + 8 * len(self.registers) + 1, 16)
        bound = re.search(r"\.maxntid ([\d, ]+)", directives)
        threads = bound[1].replace(",", "*") if bound else 1024
        sizes = ",".join(str(int(bits) // 8) for bits, _ in params)
        return "\n".join(
            [
                f"static State run_{name}(Thread* t) {{",
                f"enum {{ shared_bytes={shared} }}; register u64* r=(u64*)(t->frame+{local});",
                "register u32* w=t->words;",
                f"switch (t->resume) {{ case 0:; {start}",
                *filter(None, lines),
                "} return DONE; }",
                f'const Kernel kernel_{name}={{run_{name},"{name}",{frame},{shared},{threads},',
                f"{len(params)},{{{sizes}}}}};\n",
            ]
        )

    def _table(self, name, data):
        """Each thread has a copy in its local memory."""
        values = vector(data)
        self._variable("local", 16, 8, name, _align(len(values), 16))
        return f"memcpy((void*){self.symbols[name]},(u8[]){data},{len(values)});"

    def _variable(self, space, alignment, bits, name, count):
        size = int(bits) // 8 * int(count or 1)
        if space == "shared":
            start = _align(self.shared_bytes, int(alignment))
            self.symbols[name], self.shared_bytes = str(start), start + size
        else:
            start = _align(self.local_bytes, int(alignment))
            self.symbols[name], self.local_bytes = f"((u64)t->frame+{start})", start + size

    def _statement(self, text, site):
        if text in "{}" or text.startswith(".pragma"):
            return None
        if text.endswith(":"):
            self.labels.add(text[:-1])
            return text + ";"
        if match := re.fullmatch(r"\.reg\s*\.(\w+)\s+(.*?)(?:<(\d+)>)?", text, re.S):
            names = [f"{match[2]}{i}" for i in range(int(match[3]))] if match[3] else vector(match[2])
            return self.declared.update(dict.fromkeys(names, match[1]))
        if match := VARIABLE.fullmatch(text):
            return self._variable(*match.groups())
        negate, guard, opcode, rest = INSTRUCTION.match(text).groups()
        operands = [self._operand(x.strip()) for x in re.findall(r"\s*(\{[^}]*\}|[^,]+)", rest)]
        if opcode.startswith("cp.async") and self.declared.get(rest.rpartition(",")[2].strip()) == "pred":
            operands[3] = f"({operands[3]}&1?0:{operands[2]})"  # ignore-src, as a src-size
        condition = f"if({negate}({self._operand(guard)}&1))" if guard else ""
        jump = f"if(emulator_counting)emulator_jump_back({site});" if rest in self.labels else ""
        return f"{condition}{{{jump}{to_c(opcode, operands, site)}}}"

    def _operand(self, text):
        return re.sub(r"[%$\w.]+", lambda match: self._token(match[0]), text)

    def _token(self, token):
        if token in self.declared:
            return f"(r[{self.registers.setdefault(token, len(self.registers))}])"
        if re.match(r"\d*\.\d|\d+\.", token):
            raise NotImplementedError(f"unknown PTX operand {token}: write a float's bits, as in 0f3F800000")
        return self.symbols.get(token) or re.sub(r"^0[fFdD](?=\w{8})", "0x", token)


def _align(size, alignment):
    return size + -size % alignment
