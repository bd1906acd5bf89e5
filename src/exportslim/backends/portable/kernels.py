"""The kernels that a runtime for a microcontroller is built from, as ExecuTorch's own files list them."""

import functools
import importlib.resources

_PORTABLE = ("kernels/portable/functions.yaml", "kernels/quantized/quantized.yaml")


@functools.cache
def bare_metal_kernels(*more: str) -> frozenset[str]:
    """Return the portable and the quantized operators, and those in further files of the package."""
    import yaml  # which comes with ExecuTorch

    package = importlib.resources.files("executorch")
    lists = (
        yaml.safe_load(package.joinpath(path).read_text(encoding="utf-8")) for path in (*_PORTABLE, *more)
    )
    names = ((entry.get("op") or entry["func"]).partition("(")[0] for entries in lists for entry in entries)
    return frozenset(name if "::" in name else f"aten::{name}" for name in names)
