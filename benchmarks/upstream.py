"""The passes that ExecuTorch 1.6 ships for the same job, as a baseline."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

import torch
from executorch.exir.pass_base import ExportedProgramPassBase, ExportedProgramPassResult
from torch.export import ExportedProgram

from exportslim.lowering.stock import lower_stock
from exportslim.runtime import get_runtime

_PERMUTES = "backends.transforms.propagate_view_copy_permute_pass"
_SLICES = "backends.cadence.aot.reorder_ops"

_CLEANUPS = (
    "backends.xnnpack._passes.remove_noop_expand_copy_pass.RemoveNoopExpandCopyPass",
    "backends.transforms.remove_clone_ops.RemoveCloneOpsTransform",
    "exir.passes.cse_pass.CSEPass",
    "backends.transforms.fuse_view_copy.FuseViewCopyTransform",
    "backends.transforms.fuse_duplicate_users_pass.FuseDuplicateUsersPass",
    "backends.transforms.remove_permutes_around_elementwise_ops.RemovePermutesAroundElementwiseOps",
)
_UP_AND_DOWN = tuple(f"{_PERMUTES}.PropagateViewCopyPermute{way}Pass" for way in ("Up", "Down"))
_SLICE_MOVES = tuple(
    f"{_SLICES}.{name}"
    for name in ("PropagateSlice", "MoveSliceBeforePermutePass", "MoveSliceBeforeViewPass")
)
# Each call moves a slice past one operator.
_SLICE_ROUNDS = 2


def lower_with_upstream_passes(program: ExportedProgram) -> bytes:
    return lower_stock(program, transform_passes=[_AllPasses()])


def up_and_down_passes() -> list[Callable[..., Any]]:
    """The classes that move permutes. Each takes ``exported_program``."""
    return list(map(_find, _UP_AND_DOWN))


@functools.cache
def warm_up() -> None:
    """Imports the passes, and all that they import on first use, ahead of any timing."""
    get_runtime()  # before anything that may import the quantized kernels
    importlib.import_module("executorch.backends.cadence.aot.ops_registrations")
    lower_with_upstream_passes(torch.export.export(torch.nn.ReLU(), (torch.ones(2),)))


class _AllPasses(ExportedProgramPassBase):
    def call(self, program: ExportedProgram) -> ExportedProgramPassResult:
        transform = _find("exir.program._program._transform")
        program = _find("exir.passes.constant_prop_pass.constant_prop_pass")(program)
        for path in (*_CLEANUPS, *_UP_AND_DOWN, *_SLICE_MOVES * _SLICE_ROUNDS):
            arguments = {"exported_program": program} if path in _UP_AND_DOWN else {}
            program = transform(program, _find(path)(**arguments))
        return ExportedProgramPassResult(program, True)


def _find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    return getattr(importlib.import_module(f"executorch.{module}"), name)
