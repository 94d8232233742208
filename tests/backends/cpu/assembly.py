"""Reading the assembly that LLVM writes for x86-64 and aarch64."""

import re


def instructions(text):
    return [" ".join(line.split()) for line in text.splitlines() if re.match(r"\t[a-z{]", line)]


def inner_loops(text):
    """The instructions of each block that branches back to its own start."""
    parts = re.split(r"^(\.LBB\d+_\d+):.*$", text, flags=re.MULTILINE)
    for label, body in zip(parts[1::2], parts[2::2], strict=True):
        lines = instructions(body)
        if ends := [i for i, line in enumerate(lines) if re.search(rf"{re.escape(label)}\b", line)]:
            yield lines[: ends[-1] + 1]


def vector_spills(lines):
    """Stores of vectors, and their loads from the stack: for loops whose source has neither."""
    x86 = r".*(%[xyz]mm\d+, [-\d]*\(.*\)$|\(%rsp\).*%[xyz]mm)"
    arm = r"stu?[rp] [qd]\d|ldu?[rp] [qd]\d.*\[sp"
    return [line for line in lines if re.match(f"{x86}|{arm}", line)]
