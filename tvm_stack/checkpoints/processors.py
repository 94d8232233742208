"""A checkpoint's processor for pictures and sound, as Transformers runs it on Pillow and NumPy.

Video is left out, and with it the packages that only video needs.
"""

import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from tvm_stack.checkpoints.folder_tokenizer import load_tokenizer
from tvm_stack.checkpoints.hub import as_plain_utf8, read_json
from tvm_stack.errors import UnsupportedModelError, first_line

_SETTINGS = ("processor_config.json", "preprocessor_config.json")


def load_processor(folder: Path) -> Any:
    """The whole processor, with its tokenizer and chat template. A checkpoint's own code is never run."""
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    with _loading(folder) as plain:
        files = [plain / name for name in (*_SETTINGS, "tokenizer_config.json", "config.json")]
        stated = [read_json(path) for path in files if path.is_file()]
        named = next(filter(None, (each.get("processor_class") for each in stated)), None)
        with without_video(named or PROCESSOR_MAPPING_NAMES[stated[-1]["model_type"]]) as kind:
            parts = {"tokenizer": load_tokenizer(folder, False), "video_processor": NoVideo()}
            if "image_processor" in kind.get_attributes():
                parts["image_processor"] = load_image_processor(folder)
            settings, _ = kind.get_processor_dict(plain, local_files_only=True)
            parts = {name: parts.get(name) for name in kind.get_attributes()}
            settings, _ = kind._resolve_subprocessors(plain, settings, local_files_only=True, **parts)
            return kind.from_dict(settings)


def load_image_processor(folder: Path) -> Any:
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    with _loading(folder) as plain:
        options = {"backend": "pil", "local_files_only": True, "trust_remote_code": False}
        return AutoImageProcessor.from_pretrained(plain, **options)


class NoVideo(dict[str, Any]):
    """Stands in for a video processor. A processor writes its parts out as JSON when it is made."""

    num_frames = fps = None
    model_input_names = ()


@contextmanager
def without_video(name: str) -> Iterator[Any]:
    """Yields the processor's class of that name, which meanwhile takes `NoVideo`."""
    from transformers.models.auto.configuration_auto import model_type_to_module_name
    from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES

    types = [key for key, value in PROCESSOR_MAPPING_NAMES.items() if value == name]
    modules = map("transformers.models.{0}.processing_{0}".format, map(model_type_to_module_name, types))
    if (path := next(filter(importlib.util.find_spec, modules), None)) is None:
        raise ValueError(f"Transformers has no {name}")
    module = _import_processing(path)
    kind = getattr(module, name)
    check = kind.check_argument_for_proper_class
    with ExitStack() as stack:
        lenient = lambda self, role, part: isinstance(part, NoVideo) or check(self, role, part)  # noqa: E731
        stack.enter_context(mock.patch.object(kind, "check_argument_for_proper_class", lenient))
        if getattr(module, "num2words", str) is None:  # it spells the number of a video's frames
            stack.enter_context(mock.patch.object(module, "num2words", str))
        yield kind


def _import_processing(path: str) -> Any:
    """One that takes a function from its torchvision backend gets the same from its Pillow backend."""
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if error.name != "torchvision":
            raise
    backend = path.replace(".processing_", ".image_processing_")
    sys.modules[backend] = importlib.import_module(path.replace(".processing_", ".image_processing_pil_"))
    try:
        return importlib.import_module(path)
    finally:
        del sys.modules[backend]


@contextmanager
def _loading(folder: Path) -> Iterator[Path]:
    if not any((folder / name).is_file() for name in _SETTINGS):
        raise UnsupportedModelError(f"The checkpoint has neither {' nor '.join(_SETTINGS)}.")
    try:
        with as_plain_utf8(folder) as plain:
            yield plain
    except UnsupportedModelError:
        raise
    except Exception as error:  # damaged files and missing packages surface as almost any type
        raise UnsupportedModelError(
            f"The checkpoint's processor does not load: {first_line(error)}."
        ) from error
