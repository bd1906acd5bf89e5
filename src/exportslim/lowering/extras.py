"""The optional packages that lowering needs."""

import importlib.util

from exportslim.errors import InputError

_EXTRAS = {
    "executorch": ("ExecuTorch", ("executorch",)),
    "ethos-u": ("Arm's TOSA tools and Vela", ("tosa_serializer", "ethosu")),
}


def require_extra(extra: str) -> None:
    what, modules = _EXTRAS[extra]
    if not all(importlib.util.find_spec(module) for module in modules):
        raise InputError(f"This needs {what}. To install, run: pip install 'exportslim[{extra}]'")
