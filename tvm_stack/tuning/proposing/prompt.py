"""What the endpoint is told, and how its reply is read. None of it comes from the model's weights."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from markdown_it import MarkdownIt

from tvm_stack.artifact.profiles import Profile
from tvm_stack.measure.subjects import Bucket, Subject
from tvm_stack.measure.verdict import Rejected

MOST_CHARACTERS = 80_000  # of a prompt, which is about 22,000 tokens
_LISTED_ROUNDS, _WHOLE_ROUNDS = 30, 2  # the latest whose verdicts are sent, and whose replies too
_RULES = """\
You write compute kernels for tvmstack, in Python that builds TVM TIR. Propose one kernel with another
structure than those tried so far, which would be faster on the device described. Changing only the
schedule's numbers is pointless, since a search does that.

Answer with one fenced Python block: a whole file that defines `{name}(op, templates)`, and returns a
scheduled `tirx.PrimFunc` for that op. It may import and subclass the modules shown.
`templates.{name}(op)` is the built-in kernel, and `templates.device` is what those modules take as `cpu`
or `gpu`. The kernel must have the built-in one's parameters and layouts, and must add in the same order:
its results must have the same bits at any number of rows and threads. It must write all of its output and
nothing else. It wins if it is faster over all sizes together, and slower at none. The first line of the
file is a comment that states the idea."""


class Round(NamedTuple):
    reply: str
    verdict: str


class Brief(NamedTuple):
    subject: Subject
    profile: Profile
    schedule: object
    standing: str  # the device's ceilings, and how near the kernel comes to them
    seconds: Mapping[Bucket, float]  # of the artifact's kernel
    modules: Mapping[str, str]  # the built-in kernel's source by module, the most telling first

    def messages(self, best: Round | None, rounds: Sequence[Round], characters: int) -> list[dict[str, str]]:
        """Modules and whole replies are left out as far as it takes to keep within `characters`."""
        profile = msgspec.structs.replace(self.profile, schedule="")  # that is a path on this machine
        timings = ", ".join(f"{seconds * 1e6:.1f} us at {bucket}" for bucket, seconds in self.seconds.items())
        parts = [
            "The ops:\n" + "\n".join(map(repr, self.subject.ops)),
            f"The device's profile: {msgspec.json.encode(profile).decode()}",
            f"Its schedule: {msgspec.json.encode(self.schedule).decode()}",
            self.standing,
            f"One call of the built-in kernel takes {timings}.",
            *([f"The best so far, which is {best.verdict}:\n{_fenced(best.reply)}"] if best else []),
            *(f"Tried: {_idea(each.reply)}: {each.verdict[:200]}" for each in rounds[-_LISTED_ROUNDS:]),
        ]
        rules = _RULES.format(name=self.subject.ops[0].name)
        room, turns = characters - len(rules) - sum(map(len, parts)), list[dict[str, str]]()
        for reply, verdict in reversed(rounds[-_WHOLE_ROUNDS:]):
            answer = f"The gate's verdict: {verdict}\nMend it, or propose another."
            if (size := len(reply) + len(answer)) > room // 2:
                break
            turns[:0] = [
                {"role": "assistant", "content": reply or "..."},
                {"role": "user", "content": answer},
            ]
            room -= size
        for name, source in self.modules.items():
            if len(part := f"The module {name}:\n{_fenced(source)}") <= room:
                parts.append(part)
                room -= len(part)
        return [{"role": "system", "content": rules}, {"role": "user", "content": "\n\n".join(parts)}, *turns]


def code_in(reply: str) -> str:
    """The last fenced block that defines a function. Raises Rejected."""
    fences = (token.content for token in MarkdownIt().parse(reply) if token.type == "fence")
    if not (blocks := [text for text in fences if re.search(r"^def ", text, re.MULTILINE)]):
        raise Rejected("failed", "the reply has no fenced block of Python that defines a function")
    # The user reads a winner before accepting it, so nothing in it may hide or reorder text.
    if hidden := [each for each in blocks[-1] if not each.isprintable() and each not in "\n\t"]:
        raise Rejected("failed", f"the code has the character U+{ord(hidden[0]):04X}, which is not visible")
    return blocks[-1]


def write_proposal(path: Path, code: str, author: str) -> None:
    """With two lines of ours first, the code cannot declare an encoding in which it reads otherwise."""
    name = re.sub(r"[^\w./-]", "_", author)
    path.write_text(f"# Model-written, by {name}.\n# Read it before you accept it.\n{code}", encoding="utf-8")


def _fenced(source: str) -> str:
    return f"```python\n{source.rstrip()}\n```"


def _idea(reply: str) -> str:
    found = re.search(r"^```.*\n#\s*(.{1,200})", reply, re.MULTILINE)
    return found[1] if found else "no idea was stated"
