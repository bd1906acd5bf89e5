"""From a float program to a quantized one: the order of the steps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from exportslim.backends.quantization import Precision, Quantization
from exportslim.backends.target import Target
from exportslim.driver.manager import PassManager
from exportslim.errors import InputError, QuantizationError
from exportslim.lowering.pipeline import OPTIONAL_STAGES
from exportslim.lowering.state.names import with_state_in_buffers
from exportslim.pipeline import schedule_for
from exportslim.quantization import explanation
from exportslim.quantization.bounded import BoundedExecution
from exportslim.quantization.calibration import Calibration
from exportslim.quantization.divergence import kl_divergence
from exportslim.quantization.holdout import Calls
from exportslim.quantization.integer_regions import Ranges
from exportslim.quantization.layers import Layer, find_layers
from exportslim.quantization.measurement import Errors, Measurement, Metric, Reference
from exportslim.quantization.methods import Method
from exportslim.quantization.needs import check_calibration_fits, check_trial_fits
from exportslim.quantization.options import (
    Estimates,
    Option,
    options_of,
    uncalibrated_options_of,
    worth_trying,
)
from exportslim.quantization.preparation import (
    in_float32,
    prepared,
    with_experts_exposed,
    with_layers_exposed,
)
from exportslim.quantization.progress import Progress
from exportslim.quantization.pt2e import QuantizerRewriter
from exportslim.quantization.rewriting import Rewriter
from exportslim.quantization.search import Knapsack, Plan, estimated_error, search, smallest_plan
from exportslim.report import Report, join_reports
from exportslim.report.quantization_facts import QuantizationFacts, Trial
from exportslim.runtime import host_in_words
from exportslim.verification.execution import Programs

# What a share of the measure that the user does not prefer is worth, in shares of the preferred one.
_SECOND_CHOICE = 0.1
# And what the whole allowed error is worth, so that none is spent for next to nothing.
_WHOLE_ERROR = 0.02
_NANOSECOND = 1e-9


@dataclass(frozen=True)
class Request:
    """The arguments of ``quantize``, checked. No scheme means a choice for each layer.

    No ``max_error`` means that nothing is measured.
    """

    target: Target
    quantization: Quantization
    calls: Calls
    max_error: float | None
    metric: Metric | None
    scheme: Precision | None
    prefer: str
    spare: float
    disable: frozenset[str]

    @property
    def calibrates(self) -> bool:
        """Rounding to float16 is too fine for calibration to improve."""
        return self.calls.are_real and self.scheme is not Precision.WEIGHT_FLOAT16


class Quantizing:
    def __init__(self, programs: Programs, request: Request, folder: Path, progress: Progress):
        self._request, self._progress = request, progress
        progress.say("Optimizing")
        is_own = request.quantization.quantizer is None
        exposed = with_state_in_buffers(
            {name: with_layers_exposed(each, is_own) for name, each in programs.items()}
        )
        passes_off = request.disable.difference(OPTIONAL_STAGES)
        manager, schedule = PassManager(exposed.values()), schedule_for(request.target, passes_off)
        results = {
            name: manager.run(
                with_experts_exposed(program, manager, request.target, request.disable), schedule
            )
            for name, program in in_float32(manager, exposed, request.target).items()
        }
        self._report = join_reports({name: [result.report] for name, result in results.items()})
        # The last methods that were within the limit, which are the best.
        self._fitting: Programs = {name: result.program for name, result in results.items()}

        self._methods = [
            Method(name, prepared(manager.editor(program), is_own), manager.written)
            for name, program in self._fitting.items()
        ]
        layers, self._refused = find_layers(self._methods)
        self._estimates = Estimates(self._methods, request.calls, layers, request.quantization)
        self._precisions = {
            each: worth_trying(each, self._estimates, request.scheme, request.prefer, request.spare > 0)
            for each in layers
        }

        pt2e = None
        if quantizer := request.quantization.quantizer:
            pt2e = QuantizerRewriter(self._methods, layers, request.calls, quantizer)
            self._precisions |= {layer: [] for layer in pt2e.declined()}

        if request.scheme and not any(self._precisions.values()):
            raise self._nothing_changes(request.scheme)
        check_calibration_fits(self._fitting, self._calibrated_layers())
        if request.max_error is not None and request.target.runs_on_host:
            check_trial_fits(self._fitting, self._precisions)

        self._measure, self._output_norms = self._run_in_float(folder)
        self._calibration = self._calibrate()
        if request.calibrates:
            found = options_of(self._precisions, self._estimates, self._calibration)
        else:
            found = uncalibrated_options_of(self._precisions, self._estimates)
        estimated = progress.track("Estimating each layer's error", found, len(layers))
        self._options = dict(each for _, each in estimated)
        for statistics in self._calibration.products.values():
            statistics.drop_sample()
        floats = {layer: options[0] for layer, options in self._options.items()}
        self._float_time, self._float_bytes = self._time_of(floats), _bytes_of(floats)
        self._knapsack = Knapsack(self._options, self._objective)
        operators = request.quantization.integer_operators
        self._rewrite = pt2e or Rewriter(self._methods, self._calibration, operators, progress)
        self._trials: list[tuple[Plan, Errors]] = []

    def run(self) -> tuple[Programs, Report]:
        request = self._request
        if request.scheme:
            plan = self._named_plan(request.scheme)
        else:
            assert request.max_error is not None
            # Rounding was fitted to the calibration calls, so they alone cannot overrule the estimate.
            ceiling = math.inf if request.calls.held_out or request.metric else request.max_error
            # The search takes errors to grow as distances do, and a divergence is the square of one.
            power = 0.5 if request.metric is kl_divergence else 1
            plan = search(
                self._knapsack, lambda plan: self._try(plan) ** power, request.max_error**power, ceiling
            )
        return self._fitting, replace(self._report, quantization=self._facts(plan))

    def _run_in_float(
        self, folder: Path
    ) -> tuple[Measurement | None, Mapping[tuple[str, int], float] | None]:
        """Return the measurement and the outputs' norms, or None for one that the request does not need."""
        request = self._request
        needs_norms = request.calibrates and request.metric is not kl_divergence
        if request.max_error is None and not needs_norms:
            return None, None
        reference = Reference(self._fitting, request.calls, folder, self._progress)
        if not reference.has_floats and request.metric is None:
            if request.scheme is Precision.WEIGHT_FLOAT16:
                return None, None
            raise InputError(
                "The program has no float output to measure an error on. Return one, or pass metric=."
            )
        measure = None
        if request.max_error is not None:
            measure = Measurement(reference, request.metric, request.target, request.disable, self._progress)
        return measure, reference.norms if needs_norms else None

    def _calibrated_layers(self) -> list[Layer]:
        return [layer for layer, each in self._precisions.items() if each and self._request.calibrates]

    def _calibrate(self) -> Calibration:
        calls, operators = self._request.calls, self._request.quantization.integer_operators
        layers = self._calibrated_layers()
        static = [
            site
            for each in layers
            if Precision.STATIC_INT8 in self._precisions[each]
            for site in each.products
        ]
        ranges = Ranges([node for method in self._methods for node in method.nodes], static, operators)
        watched = [*ranges.observed, *(site.node for each in layers for site in each.sites)]
        execution = BoundedExecution(self._methods if layers else [], watched)
        count = len(calls.all) - len(calls.held_out)
        calibration = Calibration(execution, layers, ranges, self._output_norms, count)
        for index, call in self._progress.track("Calibrating", calls.all if layers else []):
            (calibration.skip if index in calls.held_out else calibration.add)(call)
        return calibration

    def _objective(self, option: Option) -> float:
        request = self._request
        time, size = option.time / (self._float_time or 1), option.bytes / self._float_bytes
        first, second = (time, size) if request.prefer == "speed" else (size, time)
        # The estimates are not in a metric's unit.
        spent = 0 if request.metric or not request.max_error else option.variance / request.max_error**2
        return first + _SECOND_CHOICE * second + _WHOLE_ERROR * min(spent, 1)

    def _time_of(self, plan: Plan) -> float:
        return self._estimates.other_time + sum(option.time for option in plan.values())

    def _try(self, plan: Plan) -> float:
        assert self._measure and self._request.max_error is not None
        doing = f"Trial {len(self._trials) + 1}"
        programs = self._rewrite(plan)
        errors = self._measure(programs, doing)
        self._progress.say(f"{doing}: error {errors.worst:.3g}, estimated {estimated_error(plan):.3g}")
        self._trials.append((plan, errors))
        # A search stops right at the limit, so without a margin other calls would often exceed it.
        error = errors.worst if self._request.scheme else errors.cautious
        if error <= self._request.max_error:
            self._fitting = programs
        return error

    def _named_plan(self, scheme: Precision) -> Plan:
        """Return each layer's most accurate form in the scheme, if that is within the limit."""
        if all(len(options) == 1 for options in self._options.values()):
            raise self._nothing_changes(scheme)
        plan = smallest_plan(self._options, self._request.spare)
        if self._measure is None or self._request.max_error is None:
            self._fitting = self._rewrite(plan)
        elif (error := self._try(plan)) > self._request.max_error:
            raise QuantizationError(
                f"The scheme {scheme.value} makes an error of {error:.3g}, "
                f"above max_error={self._request.max_error:g}. {explanation.most_at_fault(plan)}"
                "Allow more error, or use the scheme auto, which spares such layers."
            )
        return plan

    def _nothing_changes(self, scheme: Precision) -> QuantizationError:
        why = explanation.why_no_layer_changes(self._precisions, self._refused, scheme)
        return QuantizationError(f"The scheme {scheme.value} would change no layer. {why}")

    def _facts(self, chosen: Plan) -> QuantizationFacts:
        request, calls, measure = self._request, self._request.calls, self._measure
        limit = math.inf if request.max_error is None else request.max_error
        exact = Errors(0, 0 if calls.held_out else None, 0)
        errors = next((errors for plan, errors in self._trials if plan is chosen), exact)
        remarks = [*calls.remarks, *sorted(self._calibration.remarks)]
        if chosen is self._knapsack.floats:
            least = min((errors.cautious for _, errors in self._trials), default=None)
            remarks.insert(0, explanation.why_nothing_fits(self._options, self._knapsack, limit, least))
        if measure and measure.obstacle:
            remarks.append(f"The error was measured in PyTorch. {measure.obstacle}")
        processor = request.quantization.processor
        layers = [
            explanation.explain_layer(
                option, self._options[layer], self._knapsack, request.scheme, bool(self._precisions[layer])
            )
            for layer, option in chosen.items()
        ]
        return QuantizationFacts(
            scheme=request.scheme.value if request.scheme else "auto",
            max_error=_finite(limit),
            error=errors.worst if measure else None,
            calibration_error=errors.calibration if measure else None,
            held_out_error=errors.held_out,
            calibration_calls=len(calls.all) - len(calls.held_out) if calls.are_real else 0,
            held_out_calls=len(calls.held_out),
            is_measured_on_runtime=bool(measure and self._trials and not measure.obstacle),
            speedup=1 / self._share_of_time(chosen),
            float_bytes=self._float_bytes,
            bytes=_bytes_of(chosen),
            layers=layers + [explanation.explain_refusal(*refusal) for refusal in self._refused.items()],
            trials=[
                Trial(
                    self._share_of_time(plan),
                    _bytes_of(plan),
                    _finite(each.worst),
                    estimated_error(plan),
                    plan is chosen,
                )
                for plan, each in self._trials
            ],
            remarks=remarks,
            seconds=errors.seconds,
            measured_on=None if errors.seconds is None else host_in_words(),
            estimated_seconds=self._time_of(chosen) * _NANOSECOND if processor else None,
            estimated_for=processor,
        )

    def _share_of_time(self, plan: Plan) -> float:
        return self._time_of(plan) / self._float_time if self._float_time else 1


def _bytes_of(plan: Plan) -> int:
    return round(sum(option.bytes for option in plan.values()))


def _finite(value: float) -> float | None:
    """Return None in place of infinity, which JSON cannot hold."""
    return value if math.isfinite(value) else None
