"""From a checkpoint to a folder: the order of the steps."""

import math
import os
import warnings
from dataclasses import replace

from exportslim.errors import ExportWarning, InputError, VerificationError
from exportslim.frontend.checkpoint import Checkpoint
from exportslim.frontend.comparison import compare
from exportslim.frontend.folder import Exported, write_folder
from exportslim.frontend.request import Request
from exportslim.frontend.tasks import task_for
from exportslim.frontend.tasks.generation import TextGeneration
from exportslim.frontend.tasks.task import Task
from exportslim.frontend.tracing import signatures_of, tracing
from exportslim.frontend.weights import with_weights_in
from exportslim.lowering import Lowered, lower
from exportslim.quantization import Quantized, quantize
from exportslim.quantization.progress import Progress
from exportslim.report.export_facts import ExportFacts, LanguageQuality
from exportslim.report.quantization_facts import QuantizationFacts
from exportslim.resources import release_freed_memory
from exportslim.verification import verify
from exportslim.verification.execution import Execution, Programs
from exportslim.verification.needs import check_file_will_fit
from exportslim.verification.on_runtime import Session, obstacle_to_running

_MAX_ERROR = 0.02  # of the scheme auto, as a relative distance or as a divergence
_SPARE = 0.25  # of the size of a language model's 4-bit weights, to keep the layers that matter most in int8
_HARMFUL_DIVERGENCE, _HARMFUL_DISTANCE = 0.5, 0.2


def export_checkpoint(
    checkpoint: Checkpoint, folder: str | os.PathLike[str], request: Request, progress: Progress
) -> Exported:
    task = task_for(checkpoint, request)
    _check_has_data(task, request)
    progress.say("Reading the weights")
    task.load()
    release_freed_memory()
    progress.say("Tracing")
    with tracing(type(task.model).__name__):
        traced = task.trace()

    errors, quantization = [], None
    if request.scheme:
        # A quantized file cannot match transformers closely, so the float program must.
        errors = _compare(task, task.finish(traced), None, progress)
        quantized = _quantized(task, traced, progress)
        programs, quantization = task.finish(quantized.program), quantized.report.quantization
    else:
        programs = with_weights_in(task.finish(traced), checkpoint.dtype_of_weights())
        if request.verify:
            check_file_will_fit(programs.values(), request.target)

    release_freed_memory()
    progress.say(f"Optimizing and lowering for {request.target.name}")
    lowered = lower(
        programs,
        request.target,
        constant_methods=task.metadata() or None,
        backend_config=task.backend_config(),
        disable=request.disable,
        kernels=request.kernels,
        max_constant_growth=request.max_constant_growth,
        dump_dir=request.dump_dir,
    )
    obstacle, quality = obstacle_to_running(lowered), None
    if quantization:
        quality = _check_quantized(task, programs, lowered, progress)
        quantization = _with_quality(quantization, quality, is_on_runtime=not obstacle)
        _warn_if_harmful(quantization, quality)
    else:
        errors = _compare(task, programs, None if obstacle else lowered, progress)

    unchecked = obstacle or (request.target.unchecked_on_host and request.target.unchecked_on_host())
    facts = ExportFacts(
        source=checkpoint.name,
        task=task.head.name,
        methods=signatures_of(programs, task.output_names()),
        outputs_compared=len(errors),
        largest_error=max(errors, default=None),
        is_file_compared=not (quantization or obstacle),
        unchecked=[unchecked] if unchecked else [],
        quality=quality,
    )
    progress.say(f"Writing {folder}")
    return write_folder(
        folder, lowered, replace(lowered.report, quantization=quantization, export=facts), task.save
    )


def _check_has_data(task: Task, request: Request) -> None:
    if not request.scheme or task.samples or isinstance(task, TextGeneration):
        return
    assert request.target.quantization
    if request.scheme == "static_int8" or request.target.quantization.quantizer:
        raise InputError("Static int8 takes its ranges from real data. Pass some with --inputs.")
    if request.max_error is not None:
        raise InputError(
            "The error can be measured only on real data. Pass --inputs, or leave --max-error out."
        )


def _compare(task: Task, programs: Programs, lowered: Lowered | None, progress: Progress) -> list[float]:
    """Compare the file with transformers, or if there is none to run, the programs."""
    if not task.request.verify:
        return []
    progress.say("Verifying against transformers")
    if lowered is None:
        return compare(task.pairs(Execution(programs)), "The traced model", task.request.tolerance)
    with Session(lowered) as session:
        return compare(task.pairs(session), "The file", task.request.tolerance)


def _quantized(task: Task, programs: Programs, progress: Progress) -> Quantized:
    progress.say("Preparing calibration data")
    request, calls, generates = task.request, task.calibration(), isinstance(task, TextGeneration)
    scheme = "dynamic_int8" if request.scheme == "auto" and not calls else str(request.scheme)
    limit = request.max_error
    if limit is None:
        limit = _MAX_ERROR if scheme == "auto" else math.inf
    if not calls:
        message = f"The error of {scheme} is unmeasured, since there are no inputs. Pass some with --inputs."
        warnings.warn(message, ExportWarning, stacklevel=2)
    return quantize(
        programs,
        request.target,
        inputs=calls or None,
        max_error=limit,
        metric="kl_divergence" if generates else None,
        scheme=scheme,
        prefer=request.prefer,
        spare=_SPARE if generates and scheme == "int4" else 0,
        # A language model's file is measured in the end, so only a limit calls for a trial before.
        measure=bool(calls) and (not generates or scheme == "auto" or limit < math.inf),
        disable=request.disable,
        progress=progress.say,
    )


def _check_quantized(
    task: Task, programs: Programs, lowered: Lowered, progress: Progress
) -> LanguageQuality | None:
    """Measure a language model against transformers. Verify any other file against its quantized program."""
    if not isinstance(task, TextGeneration):
        if task.request.verify:
            progress.say("Verifying the quantized file")
            verify(programs, lowered)
        return None
    progress.say("Measuring against transformers")
    with Session(lowered) as session:
        quality = task.quality(Execution(programs) if obstacle_to_running(lowered) else session)
    if not math.isfinite(quality.kl_divergence):
        raise VerificationError("The quantized file gives logits that are not finite. Try a finer scheme.")
    return quality


def _warn_if_harmful(facts: QuantizationFacts, quality: LanguageQuality | None) -> None:
    if quality and quality.kl_divergence > _HARMFUL_DIVERGENCE:
        harm = f"A KL divergence of {quality.kl_divergence:.2f} will show in the text."
    elif not quality and (facts.error or 0) > _HARMFUL_DISTANCE:
        harm = f"The quantized model's outputs are {facts.error:.0%} off."
    else:
        return
    warnings.warn(f"{harm} Try a finer scheme.", ExportWarning, stacklevel=2)


def _with_quality(
    facts: QuantizationFacts, quality: LanguageQuality | None, is_on_runtime: bool
) -> QuantizationFacts:
    if quality is None or facts.error is not None:
        return facts
    return replace(facts, error=quality.kl_divergence, is_measured_on_runtime=is_on_runtime)
