"""Inference of a stored graph with ONNX Runtime."""

import os
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from skinseg._typing import Array

# Without this, importing ONNX Runtime stores a device identifier and starts uploading usage events.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
import onnxruntime

__all__ = ["Network", "load_graph", "onnxruntime"]

Network = Callable[[Array], list[Array]]


@lru_cache(1)
def load_graph(graph: bytes) -> Network:
    """Return a function that runs the serialised ONNX `graph` on (H, W, 3) uint8 RGB.

    Each output is (channels, rows, columns) float32. The last session is cached, so that a caller can preload it.
    """
    options = onnxruntime.SessionOptions()
    # Parallelism across images scales better than parallelism within one image.
    options.intra_op_num_threads = 1
    # A memory plan is cached for every input shape, and a batch of images can have many shapes.
    options.enable_mem_pattern = False
    # Dequantise the int8 weights once at load time, instead of selecting integer kernels.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    options.log_severity_level = 4
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"], enable_fallback=False)

    def run_session(image: Array) -> list[Array]:
        batch = np.ascontiguousarray(image.transpose(2, 0, 1)[None], np.float32)
        return [output[0] for output in session.run(None, {"image": batch})]

    return run_session
