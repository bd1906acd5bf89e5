"""The measurements behind docs/benchmarks.md. Run them with ``python -m benchmarks``."""

import os

from benchmarks import processors

# ONNX Runtime and OpenVINO report their use over the network, unless told not to before they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

if os.environ.get(processors.WITHOUT_AVX512):
    processors.hide_avx512()
