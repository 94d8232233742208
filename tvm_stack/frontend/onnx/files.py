"""Reading an ONNX file, and the tensors that it keeps in other files."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from tvm_stack.errors import SourceError
from tvm_stack.frontend.onnx.values import Array

_PROTOBUF_LIMIT = 2**31
_REMEDY = "Download or export the model again."


class ModelFile:
    """`model` still refers to its external data, which `read` maps into memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if path.stat().st_size >= _PROTOBUF_LIMIT:
                raise self.damaged("it is over 2 GiB, so its weights would have to be external data")
            content = path.read_bytes()
        except OSError as error:
            raise SourceError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
        if content.startswith(b"version https://git-lfs"):
            raise SourceError(f"{path} is a Git LFS pointer, not the model. Fetch it with `git lfs pull`.")
        try:
            self.model = onnx.ModelProto.FromString(content)
        except (DecodeError, UnicodeDecodeError) as error:
            raise self.damaged("it is cut short, or of another format") from error
        if not self.model.graph.output or not self.model.opset_import:
            raise self.damaged("it has no graph with outputs, or names no operator set")
        for tensor in self.model.graph.initializer:
            if tensor.data_location == TensorProto.EXTERNAL:
                self._locate(tensor)

    def damaged(self, reason: str) -> SourceError:
        return SourceError(f"{self.path} is not a valid ONNX model: {reason}. {_REMEDY}")

    def read(self, tensor: TensorProto) -> Array:
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                return numpy_helper.to_array(tensor)
            file, offset, length = self._locate(tensor)
            stored = np.memmap(file, np.uint8, "r", offset, length) if length else np.zeros(0, np.uint8)
            if _bits(tensor) >= 8:
                dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
                return np.asarray(stored).view(dtype).reshape(tuple(tensor.dims))
            packed = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=stored.tobytes())
            return numpy_helper.to_array(packed)
        except (ValueError, TypeError, KeyError, OSError) as error:
            raise self.damaged(f"its tensor {tensor.name!r} cannot be read ({error})") from error

    def read_sparse(self, sparse: onnx.SparseTensorProto) -> Array:
        values, indices = self.read(sparse.values), self.read(sparse.indices)
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(indices.T, dense.shape)] = (
                values
            )
        except (ValueError, IndexError) as error:
            raise self.damaged(f"its tensor {sparse.values.name!r} cannot be read ({error})") from error
        return dense

    def _locate(self, tensor: TensorProto) -> tuple[Path, int, int]:
        fields = {entry.key: entry.value for entry in tensor.external_data}
        location = fields.get("location", "")
        try:
            length = (math.prod(tensor.dims) * _bits(tensor) + 7) // 8
            offset, stated = int(fields.get("offset", 0)), int(fields.get("length", length))
        except (ValueError, KeyError) as error:
            raise self.damaged(f"its tensor {tensor.name!r} has no valid type, offset or length") from error
        if not location or "\0" in location or min(offset, length) < 0 or stated != length:
            raise self.damaged(f"the place or length of its tensor {tensor.name!r} is wrong")
        file = Path(os.path.realpath(self.path.parent / location))
        if Path(location).is_absolute() or not any(file.is_relative_to(root) for root in self._roots()):
            raise SourceError(
                f"{self.path} keeps its tensor {tensor.name!r} in {location}, which leads outside the "
                "model's folder. Put the data beside the model, and name it by a relative path."
            )
        if not file.is_file():
            raise SourceError(
                f"{self.path} keeps its weights in {location}, which is missing. Put that file beside it."
            )
        if (size := file.stat().st_size) < offset + length:
            raise SourceError(
                f"{self.path.parent / location} has {size:,} bytes, but the tensor {tensor.name!r} ends at "
                f"{offset + length:,}. {_REMEDY}"
            )
        return file, offset, length

    def _roots(self) -> list[Path]:
        """In a Hub cache, the files of `snapshots/COMMIT` are links into `blobs`."""
        folder = self.path.parent.resolve()
        snapshots = [parent for parent in folder.parents if parent.name == "snapshots"]
        return [folder, *(parent.with_name("blobs") for parent in snapshots)]


def _bits(tensor: TensorProto) -> int:
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    packed = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4": 4, "float6": 6}
    return packed.get(dtype.name.partition("_")[0], dtype.itemsize * 8)
