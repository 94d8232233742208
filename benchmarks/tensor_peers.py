"""ONNX Runtime and OpenVINO, each as a function from named inputs to a model's first output."""

import os
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from tvm_stack.machine import best_cpu_profile

Inputs = dict[str, Any]
Run = Callable[[Inputs], Any]

# Neither peer may report its use. OpenVINO's converter does so on import, unless this package is missing.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]


def onnx_runtime(file: Path, threads: int) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    return lambda inputs: session.run(None, inputs)[0]


def openvino(file: Path, threads: int, precision: str, inputs: Inputs) -> Run:
    """It is compiled for the shapes of `inputs` alone, which is its fastest setting."""
    import openvino

    core = openvino.Core()
    model = core.read_model(file)
    model.reshape({name: list(x.shape) for name, x in inputs.items()})
    settings = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": precision}
    request = core.compile_model(
        model, "CPU", settings | {"PERFORMANCE_HINT": "LATENCY"}
    ).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True)[0]


def openvino_has_bf16() -> bool:
    import openvino

    return "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def versions() -> str:
    import onnxruntime
    import openvino

    return f"ONNX Runtime {onnxruntime.__version__}, OpenVINO {openvino.__version__.partition('-')[0]}"


def fuse(source: Path, result: Path) -> None:
    """ONNX Runtime's own optimizer for transformers, which fuses more than a session does."""
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(result))


def quantize(source: Path, result: Path, calibration: Iterable[Inputs] | None) -> None:
    """ONNX Runtime's own int8, as it advises: static with `calibration`, and otherwise dynamic."""
    from onnx import TensorProto
    from onnxruntime import quantization

    # Without VNNI, its sums of 8-bit weights saturate, so it takes 7 bits.
    options = {"per_channel": True, "reduce_range": best_cpu_profile().int8_dot == "avx2"}
    if calibration is None:
        extra = {"DefaultTensorType": TensorProto.FLOAT}  # of what the fused ops give
        quantization.quantize_dynamic(source, result, extra_options=extra, **options)
        return
    batches = iter(calibration)

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> Inputs | None:
            return next(batches, None)

    unsigned = quantization.QuantType.QUInt8  # what its fast x86 kernels take
    quantization.quantize_static(source, result, Reader(), activation_type=unsigned, **options)
