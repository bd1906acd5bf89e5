#!/usr/bin/env bash
# Builds runner.cpp on ExecuTorch's aarch64 and x86-64 wheels, and count.c, in the folder CACHE. It needs Linux
# on x86-64, and does only the work that is left to do.
#
#     setup.sh CACHE PYTHON       PYTHON must have pip
set -euo pipefail
here=$(dirname "$(realpath "$0")")
python=$2
version=1.6.0

fail() {
  echo "$1" >&2
  exit 1
}

type aarch64-linux-gnu-g++ x86_64-linux-gnu-g++ qemu-x86_64 unzip &>/dev/null ||
  fail "The emulated processors need these Debian packages: $(xargs <"$here/packages.txt")"

mkdir -p "$1"
cd "$1"
exec 9>lock
flock 9 # several test processes may start at once

# Debian 12's QEMU 7.2 gets SME's int8 products wrong, and has no SME2.
if [[ ! -x emulator/bin/qemu-execve-aarch64 ]]; then
  type micromamba &>/dev/null || fail "The emulator for Arm comes from conda-forge. Install micromamba, and put it on PATH."
  rm -rf emulator
  micromamba create --quiet --yes --prefix "$PWD/emulator" --channel conda-forge 'qemu-execve-aarch64>=10'
fi

for arch in aarch64 x86_64; do
  wheel=$arch/$version/executorch
  if [[ ! -d $wheel ]]; then # only lib/ and include/ are used, so the wheel for any Python will do
    rm -rf "$arch" partial
    "$python" -m pip download --quiet --disable-pip-version-check --no-deps --only-binary=:all: \
      --python-version 3.12 --platform "manylinux_2_28_$arch" --dest partial "executorch==$version"
    unzip -q partial/*.whl 'executorch/lib/*' 'executorch/include/*' -d partial
    mkdir -p "$arch/$version"
    mv partial/executorch "$wheel"
    rm -r partial
  fi
  if ! cmp -s "$here/runner.cpp" "$arch/runner.cpp"; then
    # Kernels and backends register themselves when they are loaded, hence --no-as-needed.
    "$arch-linux-gnu-g++" -std=c++20 -O1 "$here/runner.cpp" -o "$arch/runner" \
      -isystem "$wheel/include" -isystem "$wheel/include/executorch/runtime/core/portable_type/c10" \
      -DC10_USING_CUSTOM_GENERATED_MACROS -DET_EVENT_TRACER_ENABLED -DET_USE_THREADPOOL \
      -L"$wheel/lib" -Wl,-rpath,"\$ORIGIN/$version/executorch/lib" -Wl,--no-as-needed \
      -lexecutorch{,_threadpool,_backend_xnnpack,_kernels_optimized,_kernels_quantized}
    cp "$here/runner.cpp" "$arch/"
  fi
done

if ! cmp -s "$here/count.c" count.c; then
  gcc -O2 -shared -fPIC "$here/count.c" -o count.so
  cp "$here/count.c" .
fi
