"""``quantize``: the fastest or smallest program within an error that the user sets.

This file does not import torchao, so that its absence shows only in a call.
"""

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch.export import ExportedProgram

from exportslim.backends.quantization import Precision, Quantization
from exportslim.backends.registry import PRESETS, get_target
from exportslim.backends.target import Target
from exportslim.errors import InputError
from exportslim.extras import require_executorch, require_extra
from exportslim.graph.signature import check_is_program
from exportslim.isolation import isolated
from exportslim.quantization.divergence import kl_divergence
from exportslim.quantization.holdout import calls_for, checking_calls_for, unmeasured_calls_for
from exportslim.quantization.progress import open_progress
from exportslim.report import Report
from exportslim.spooling import temporary_folder
from exportslim.verification.execution import Programs

__all__ = ["Quantized", "quantize"]

_SCHEMES = {"auto": None} | {each.value: each for each in Precision if each is not Precision.FLOAT}

P = TypeVar("P", ExportedProgram, Mapping[str, ExportedProgram])


@dataclass(frozen=True)
class Quantized(Generic[P]):
    """An ordinary quantized program, or a dict of methods, for ``lower``, and what was chosen and why."""

    program: P = field(repr=False)
    report: Report
    target: Target = field(repr=False)


@isolated()
def quantize(
    program: P,
    target: Target | str = "xnnpack",
    *,
    inputs: Any = None,
    max_error: float = 0.02,
    metric: Callable[[Any, Any], Any] | str | None = None,
    scheme: str = "auto",
    prefer: str = "speed",
    spare: float = 0,
    measure: bool = True,
    disable: Collection[str] = (),
    progress: Callable[[str], object] | None = None,
) -> Quantized[P]:
    """Return the optimized program, with each layer as coarse as ``max_error`` allows.

    Args:
        program: A program in float32, bfloat16 or float16, or a dict of methods. It is left as it is.
        target: A ``Target``, or the name of a preset.
        inputs: Real calls in the order of use: a list, a ``DataLoader`` or any other iterable. A
            quarter are kept from calibration, to confirm the error. By default, the example. For
            several methods, ``(method, call)`` pairs, or a dict of calls by method.
        max_error: The largest relative L2 distance of any float output from the float program's.
        metric: Replaces that distance. It takes the float outputs and the quantized outputs of one
            call and returns a number, whose mean over the calls must be within ``max_error``.
            ``kl_divergence`` names the mean KL divergence of the logits in the first output.
        scheme: ``auto`` chooses for each layer. ``dynamic_int8``, ``static_int8``, ``weight_int8``,
            ``int4`` and ``weight_float16`` apply to all layers. They raise ``QuantizationError`` above
            ``max_error``, or if no layer would change.
        prefer: ``speed`` or ``size``: what ``auto`` spends the error on.
        spare: The share by which the weights of a named scheme may grow, so that the layers that
            matter most take the next finer precision.
        measure: False applies a named scheme without measuring its error, and so without a limit.
            All inputs then calibrate. With none, each weight is rounded to its nearest value.
        disable: Names of passes, and of optional stages of lowering, to switch off.
        progress: Is called with a line for each step. By default a terminal shows a spinner.
    """
    methods = _methods_of(program)
    target = get_target(target)
    quantization = quantization_of(target, scheme)
    if not isinstance(max_error, Real) or not max_error >= 0:
        raise InputError(f"max_error is {max_error!r}. Pass a number of 0 or more, such as 0.02 for 2%.")
    if prefer not in ("speed", "size"):
        raise InputError(f"prefer is {prefer!r}. Pass 'speed' or 'size'.")
    metric = kl_divergence if metric == "kl_divergence" else metric
    if metric is not None and not callable(metric):
        raise InputError(
            f"metric is {metric!r}. Pass 'kl_divergence', or a function of the float and quantized outputs."
        )
    if not isinstance(spare, Real) or not spare >= 0:
        raise InputError(f"spare is {spare!r}. Pass a number of 0 or more, such as 0.25 for a quarter.")
    if scheme == "auto" and (spare or not measure):
        raise InputError("The scheme auto chooses by measuring. Name a scheme to use spare or measure=False.")
    if inputs is None and not measure and (scheme == "static_int8" or spare):
        raise InputError("Static ranges and spared layers come from calibration. Pass real calls as inputs.")
    require_extra("quantize", "torchao", ["torchao"])
    require_executorch()
    # Calibration needs autograd, whatever mode the caller is in.
    with torch.inference_mode(False), torch.no_grad():
        if scheme == "weight_float16":
            calls = checking_calls_for(program, inputs)
            measure = measure and bool(calls.all)
        else:
            calls = calls_for(program, inputs) if measure else unmeasured_calls_for(program, inputs)
        from exportslim.quantization.steps import Quantizing, Request

        disabled = frozenset([disable] if isinstance(disable, str) else disable)
        limit = float(max_error) if measure else None
        request = Request(
            target, quantization, calls, limit, metric, _SCHEMES[scheme], prefer, float(spare), disabled
        )
        with tempfile.TemporaryDirectory(dir=temporary_folder()) as folder, open_progress(progress) as shown:
            quantized, report = Quantizing(methods, request, Path(folder), shown).run()
    return Quantized(quantized if isinstance(program, Mapping) else quantized["forward"], report, target)


def _methods_of(given: Any) -> Programs:
    methods = given if isinstance(given, Mapping) and given else {"forward": given}
    for program in methods.values():
        check_is_program(program)
        if program.dialect == "EDGE":
            raise InputError("The program is in the edge dialect. Pass the program from before to_edge.")
    return methods


def quantization_of(target: Target, scheme: str) -> Quantization:
    if not isinstance(scheme, str) or scheme not in _SCHEMES:
        raise InputError(f"There is no scheme {scheme!r}. The schemes are: {', '.join(_SCHEMES)}.")
    if target.quantization is None:
        able = ", ".join(name for name, preset in PRESETS.items() if preset.quantization)
        raise InputError(f"The target {target.name!r} has no quantized kernels. Quantize for one of: {able}.")
    if target.quantization.quantizer and _SCHEMES[scheme] not in (None, Precision.STATIC_INT8):
        raise InputError(f"{target.name} has static kernels only. Use the scheme auto or static_int8.")
    return target.quantization
