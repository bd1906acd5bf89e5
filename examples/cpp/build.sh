#!/bin/sh
# Builds generate.cpp on Linux, against the headers and libraries in the installed wheel of ExecuTorch.
# Usage: build.sh OUTPUT
set -eu
wheel=$("${PYTHON:-python}" -c 'import executorch; print(*executorch.__path__)')

# Kernels and backends register themselves when they are loaded, hence --no-as-needed.
"${CXX:-c++}" -std=c++20 "$(dirname "$0")/generate.cpp" -o "$1" \
  -isystem "$wheel/include" -isystem "$wheel/include/executorch/runtime/core/portable_type/c10" \
  -DC10_USING_CUSTOM_GENERATED_MACROS -DET_EVENT_TRACER_ENABLED -DET_USE_THREADPOOL \
  -L"$wheel/lib" -Wl,-rpath,"$wheel/lib" -Wl,--no-as-needed -lexecutorch -lexecutorch_threadpool \
  -lexecutorch_backend_xnnpack -lexecutorch_kernels_optimized -lexecutorch_kernels_quantized
