"""The ways in which models mark reasoning and tool calls in their text."""

import re
from dataclasses import dataclass
from enum import Enum, auto

THINK_START, THINK_END = "<think>", "</think>"


class Thinking(Enum):
    """The state of the think block at the end of a prompt."""

    UNKNOWN = auto()  # its template has no think block, so the tags are plain text
    OFF = auto()
    POSSIBLE = auto()  # the answer may open with a block
    BEGUN = auto()  # the prompt has opened one


@dataclass(frozen=True)
class CallMarkup:
    """Calls are written as `marker lead {call} between {call} ... trail`."""

    marker: str
    lead: str = ""
    between: str | None = None  # None: the template takes only one call a turn
    trail: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # the marker is optional, and a call can only open the answer

    @property
    def tokens(self) -> tuple[str, ...]:
        """What may be a special token, and must reach the parser all the same."""
        return self.marker, self.trail.strip()

    def writes(self, text: str, name: str) -> bool:
        """Whether `text` has a call of the function `name` in this markup."""
        start = "" if self.bare else rf"{re.escape(self.marker)}\s*{re.escape(self.lead.strip())}\s*"
        call = rf'\{{\s*"name":\s*"{name}",\s*"{self.arguments_key}":\s*\{{'
        return re.search(start + call, text) is not None


HERMES = CallMarkup("<tool_call>", "\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
MISTRAL = CallMarkup("[TOOL_CALLS]", "[", ", ", "]")
LLAMA = CallMarkup("<|python_tag|>", arguments_key="parameters", bare=True)
MARKUPS = (HERMES, MISTRAL, LLAMA)
