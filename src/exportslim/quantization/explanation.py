"""Why each layer has its precision, in words."""

import math
from collections.abc import Mapping, Sequence

from torch.fx import Node

from exportslim.backends.quantization import Precision
from exportslim.graph.journal import label_of
from exportslim.quantization.layers import Layer, name_for
from exportslim.quantization.options import Option
from exportslim.quantization.search import Knapsack, Plan
from exportslim.report.quantization_facts import LayerFacts

_BLAMED = 3


def explain_layer(
    chosen: Option, options: Sequence[Option], knapsack: Knapsack, is_named: bool, has_kernel: bool
) -> LayerFacts:
    better = [each for each in options if knapsack.objective(each) < knapsack.objective(chosen)]
    next_best = min(better, key=lambda option: option.variance, default=None)
    is_float = chosen.precision is Precision.FLOAT
    if len(options) == 1:
        reason = "no call reached it with finite values" if has_kernel else "the target has no kernel for it"
    elif is_named and any(each.bytes < chosen.bytes for each in options):
        reason = "it is among the layers that matter most"
    elif is_named:
        reason = "the nearest to the scheme that the target has for it"
    elif next_best:
        name = "less smoothing" if next_best.precision is chosen.precision else next_best.precision.value
        reason = f"{name} would make an error of {math.sqrt(next_best.variance):.2g}"
    else:
        reason = "quantizing it would gain nothing" if is_float else "nothing would gain more"
    if chosen.smoothing:
        reason = f"outliers moved into the weights; {reason}"
    error = math.sqrt((next_best if is_float and next_best else chosen).variance)
    layer = chosen.layer
    operators = ", ".join(dict.fromkeys(label_of(site.node) for site in layer.sites))
    return LayerFacts(layer.name, operators, chosen.precision.value, reason, error, round(chosen.bytes))


def explain_refusal(node: Node, reason: str) -> LayerFacts:
    return LayerFacts(name_for(node), label_of(node), Precision.FLOAT.value, reason, 0, 0)


def most_at_fault(plan: Plan) -> str:
    worst = sorted(plan.values(), key=lambda option: -option.variance)[:_BLAMED]
    total = sum(option.variance for option in plan.values())
    shares = (f"{each.layer.name} ({each.variance / total:.0%})" for each in worst if each.variance)
    return ", ".join(shares)


def why_nothing_fits(
    options: Mapping[Layer, Sequence[Option]], knapsack: Knapsack, limit: float, least: float | None
) -> str:
    """``least`` is the lowest error that was measured, if any was."""
    if all(len(each) == 1 for each in options.values()):
        return "Nothing was quantized: the program has no layer that the target can quantize."
    if not knapsack.can_gain:
        return "Nothing was quantized: no layer would gain by it."
    found = f"is estimated at {knapsack.least_error:.2g}" if least is None else f"was {least:.2g}"
    return f"Nothing was quantized: the least error of any choice {found}, above max_error={limit:g}."
