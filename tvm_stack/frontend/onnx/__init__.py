"""ONNX files into Relax, with every shape a formula of the inputs' dimensions."""

from tvm_stack.frontend.onnx.model import import_onnx

__all__ = ["import_onnx"]
