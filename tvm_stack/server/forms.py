"""Reading a multipart form, in memory and within limits."""

import io
import logging
import math

from tvm_stack.errors import RequestError

MAX_FORM_FIELDS = 64
MAX_FIELD_BYTES = 2**18  # of one that is not a file

logging.getLogger("python_multipart").propagate = False  # it logs what it raises, in the client's words
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


def parse_form(data: bytes, content_type: str) -> dict[str, list[bytes]]:
    """The values under each name, of fields and files alike."""
    from python_multipart.multipart import Field, File, FormParser, parse_options_header

    form: dict[str, list[bytes]] = {}
    ended: list[bool] = []

    def add(part: Field | File) -> None:
        if sum(map(len, form.values())) == MAX_FORM_FIELDS:
            raise ValueError(f"it has more than {MAX_FORM_FIELDS} parts")
        if isinstance(part, File):
            assert isinstance(part.file_object, io.BytesIO)
            value = part.file_object.getvalue()
        else:
            value = part.value or b""
        form.setdefault((part.field_name or b"").decode(errors="replace"), []).append(value)

    kind, options = parse_options_header(content_type)
    if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
        raise RequestError(
            f"The request's Content-Type is {content_type!r:.80}, but this path takes multipart/form-data, "
            "as `curl -F file=@speech.wav` sends it."
        )
    config = {"MAX_FIELD_SIZE": MAX_FIELD_BYTES, "MAX_MEMORY_FILE_SIZE": math.inf}
    try:
        boundary = options[b"boundary"]
        parser = FormParser(
            "multipart/form-data", add, add, lambda: ended.append(True), boundary, config=config
        )
        parser.write(data)
        if not ended:
            raise ValueError("it stops before its last boundary")
    except ValueError as error:
        raise RequestError(f"The request body is not a valid form: {str(error).rstrip('.'):.200}.") from None
    return form


def name_in_form(data: bytes, content_type: str) -> str:
    """A form that is not valid names no model. The first then says what is wrong with it."""
    try:
        return parse_form(data, content_type).get("model", [b""])[-1].decode(errors="replace")
    except RequestError:
        return ""
