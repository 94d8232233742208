"""The form of OpenAI's transcriptions and translations."""

from typing import Annotated, Any, ClassVar, Literal

import msgspec

from tvm_stack.engine.speech.options import SpeechKeywords
from tvm_stack.engine.speech.transcript import TIMED_FORMATS, Format
from tvm_stack.errors import RequestError
from tvm_stack.server.forms import parse_form
from tvm_stack.server.parsing import Fields, Neutral, parse

_LISTS = ("timestamp_granularities",)
_JSON_VALUES = ("temperature", "seed", "stream")


class AudioBody(Fields, kw_only=True):
    neutral: ClassVar[Neutral] = {
        "chunking_strategy": ("auto",),
        "to_language": ("en",),
        **dict.fromkeys(("include", "keywords", "languages", "hotwords"), ()),
        **dict.fromkeys(("known_speaker_names", "known_speaker_references"), ()),
        **dict.fromkeys(("top_k", "top_p", "min_p", "max_completion_tokens", "use_beam_search"), ()),
        **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), ()),
    }

    language: str | None = None
    prompt: str | None = None
    response_format: Format = "json"
    temperature: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0
    timestamp_granularities: list[Literal["segment", "word"]] = []  # noqa: RUF012
    stream: bool = False
    seed: int | None = None
    cache_salt: str | None = None

    def keywords(self, translates: bool) -> SpeechKeywords:
        if "word" in self.timestamp_granularities:
            raise RequestError(
                "Word timestamps are not supported. Ask for segment timestamps.", "timestamp_granularities"
            )
        timed = self.response_format in TIMED_FORMATS
        if self.stream and timed:
            raise RequestError(
                f"A stream has only text, and cannot be {self.response_format}. Leave out stream.",
                "stream",
            )
        return SpeechKeywords(
            language=self.language,
            task="translate" if translates else "transcribe",
            prompt=self.prompt,
            timestamps=timed or None,
            temperature=self.temperature,
            seed=self.seed,
            cache_salt=self.cache_salt,
        )


def parse_audio(data: bytes, content_type: str) -> tuple[AudioBody, bytes]:
    """The fields, checked as those of a JSON body are, and the file."""
    form = parse_form(data, content_type)
    if len(files := form.pop("file", [])) != 1:
        raise RequestError(f"The form needs one part named file, and has {len(files)}.", "file")
    fields: dict[str, Any] = {}
    for spelled, values in form.items():
        name = spelled.partition("[")[0]  # clients write a list's items as name[] or name[0]
        try:
            texts = [value.decode() for value in values if value]
        except UnicodeError:
            raise RequestError(
                f"{name!r:.80} is not UTF-8 text. Send the sound as file.", name[:80]
            ) from None
        if name in _LISTS:
            fields[name] = fields.get(name, []) + texts
        elif texts:
            fields[name] = _json_value(texts[-1]) if name in _JSON_VALUES else texts[-1]
    return parse(msgspec.json.encode(fields), AudioBody), files[0]


def _json_value(text: str) -> object:
    """A form has only text. What is no number or boolean stays so, and is refused under its field's name."""
    try:
        return msgspec.json.decode(text.lower(), type=bool | int | float)
    except msgspec.DecodeError:
        return text
