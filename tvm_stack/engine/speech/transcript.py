"""What a transcription gives, and its text formats."""

import html
import json
import math
import re
from dataclasses import asdict, dataclass
from typing import Any, Literal

Format = Literal["text", "json", "verbose_json", "srt", "vtt"]
TIMED_FORMATS = ("verbose_json", "srt", "vtt")

# SRT has no escapes, so an unseen character breaks up what a player would take for a tag or a timing line.
_SRT_MARKUP = re.compile(r"(?<=<)(?=[/A-Za-z])|(?<=\{)(?=\\|\w:)|(?<=--)(?=>)")
_WORD_JOINER = "\u2060"


@dataclass(frozen=True)
class Segment:
    """Has the fields of OpenAI's. The last four are of its whole window."""

    id: int
    seek: int  # the window's first frame
    start: float  # seconds
    end: float
    text: str  # usually starts with a space
    tokens: list[int]  # with its timestamps
    temperature: float
    avg_logprob: float
    compression_ratio: float  # of the text
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    task: str
    language: str | None  # the code of the one spoken; None if it was not given, and nothing was said
    language_name: str | None  # in English
    duration: float  # seconds
    segments: list[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    def formatted(self, form: Format) -> str:
        """As OpenAI's API gives it for that `response_format`."""
        match form:
            case "text":
                return f"{self.text}\n"
            case "srt":
                return "".join(
                    f"{number}\n{_timing(each, ',')}\n{_SRT_MARKUP.sub(_WORD_JOINER, _line(each))}\n\n"
                    for number, each in enumerate(self.segments, 1)
                )
            case "vtt":
                return "WEBVTT\n\n" + "".join(
                    f"{_timing(each, '.')}\n{html.escape(_line(each), quote=False)}\n\n"
                    for each in self.segments
                )
            case "json":
                details: dict[str, Any] = {}
            case "verbose_json":
                language = "english" if self.task == "translate" else self.language_name or "unknown"
                details = {"task": self.task, "language": language, "duration": self.duration}
                details["segments"] = list(map(asdict, self.segments))
            case _:
                raise ValueError(f"There is no format {form!r}. Give text, json, verbose_json, srt or vtt.")
        usage = {"type": "duration", "seconds": math.ceil(self.duration)}
        return json.dumps({"text": self.text, **details, "usage": usage}, ensure_ascii=False) + "\n"


def _line(segment: Segment) -> str:
    """An empty line would end the cue."""
    return " ".join(segment.text.split())


def _timing(segment: Segment, point: str) -> str:
    def clock(seconds: float) -> str:
        whole, thousandths = divmod(round(1000 * seconds), 1000)
        return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{thousandths:03}"

    return f"{clock(segment.start)} --> {clock(segment.end)}"
