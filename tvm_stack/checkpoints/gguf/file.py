"""A GGUF file's metadata, and its tensors under llama.cpp's names."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tvm_stack.checkpoints.checkpoint import ALL, COLUMNS, FLOAT_TYPES, Encoding, LazyTensor
from tvm_stack.checkpoints.gguf.blocks import EXACT
from tvm_stack.checkpoints.hub_names import gguf_parts
from tvm_stack.errors import SourceError, UnsupportedModelError


@dataclass(frozen=True)
class GgufTensor(LazyTensor):
    kind: Any  # a GGMLQuantizationType
    offset: int  # in the file
    size: int  # in bytes

    def read(self, rows: slice = ALL) -> torch.Tensor:
        raw = self._bytes(rows)
        if self.kind.name in FLOAT_TYPES:
            values = torch.from_numpy(raw).view(FLOAT_TYPES[self.kind.name])
        else:
            try:
                with np.errstate(all="ignore"):  # damage is reported where the values are used
                    values = torch.from_numpy(_package().dequantize(raw, self.kind))
            except NotImplementedError as error:
                raise UnsupportedModelError(
                    f"The tensor {self.key} in {self.file} is {self.kind.name}, which the gguf package "
                    "cannot decode. Build from another quantization of the model."
                ) from error
        return values.reshape(-1, *self.shape[1:])

    def read_factor(self, name: str, rows: slice) -> torch.Tensor:
        if name == COLUMNS:
            return torch.arange(self.shape[-1]).int().expand(self.shape)[rows]
        count, size = _package().GGML_QUANT_SIZES[self.kind]
        each = torch.from_numpy(EXACT[self.kind.name][1][name](self._bytes(rows).reshape(-1, size))).float()
        return each[..., None].expand(-1, -1, count // each.shape[1]).reshape(-1, *self.shape[1:])

    def member(self, index: int) -> "GgufTensor":
        """One entry along the first axis."""
        size = self.size // self.shape[0]
        return replace(self, shape=self.shape[1:], offset=self.offset + index * size, size=size)

    def _bytes(self, rows: slice) -> Any:
        (start, stop, _), width = rows.indices(self.shape[0]), self.size // self.shape[0]
        raw = np.fromfile(self.file, np.uint8, (stop - start) * width, offset=self.offset + start * width)
        return raw.reshape(-1, width)


@dataclass(frozen=True)
class GgufFile:
    path: Path
    metadata: dict[str, Any]
    tensors: dict[str, GgufTensor]

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))


def open_gguf(path: Path) -> GgufFile:
    parts = gguf_parts(path)
    if missing := [part.name for part in parts if not part.is_file()]:
        raise SourceError(f"{path} is one part of a model, and {', '.join(missing)} must be beside it.")
    return _read(tuple((part, part.stat().st_ctime_ns, part.stat().st_size) for part in parts))


@functools.lru_cache(maxsize=1)  # a large vocabulary takes seconds to parse
def _read(parts: tuple[tuple[Path, int, int], ...]) -> GgufFile:
    gguf, metadata, tensors = _package(), dict[str, Any](), {}
    for path, _, _ in parts:
        try:
            reader = gguf.GGUFReader(path)
            metadata = {key: field.contents() for key, field in reader.fields.items()} | metadata
        except Exception as error:  # damaged files surface as almost any type
            raise SourceError(
                f"{path} is not a whole GGUF file, or is newer than the gguf package ({error}). "
                "Download or copy it again."
            ) from error
        if reader.byte_order != "I":
            raise UnsupportedModelError(f"{path} has another byte order than this machine. Convert it again.")
        for entry in reader.tensors:
            kind, shape = entry.tensor_type, tuple(map(int, entry.shape[::-1]))
            blocks = gguf.GGML_QUANT_SIZES[kind][0] > 1
            tensors[entry.name] = GgufTensor(
                path,
                entry.name,
                shape,
                "F32" if blocks else kind.name,
                kind,
                int(entry.data_offset),
                int(entry.n_bytes),
                encoding=Encoding(kind.name, EXACT.get(kind.name, [None])[0]) if blocks else None,
            )
    if metadata.get("split.count", 1) > len(parts):
        raise SourceError(
            f"{parts[0][0]} is one of {metadata['split.count']} parts. "
            "Give them back their names, NAME-00001-of-0000N.gguf, or join them with llama-gguf-split."
        )
    return GgufFile(parts[0][0], metadata, tensors)


def _package() -> Any:
    try:
        import gguf
    except ImportError as error:
        raise SourceError("Reading GGUF needs the gguf package: `pip install gguf`.") from error
    return gguf
