"""Why each layer has its precision, in words."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

from torch.fx import Node

from exportslim.backends.quantization import Precision
from exportslim.graph.journal import label_of
from exportslim.quantization.layers import Layer, name_for
from exportslim.quantization.options import Option
from exportslim.quantization.search import Knapsack, Plan
from exportslim.report.quantization_facts import LayerFacts

_BLAMED = 3
_NO_KERNEL, _NOT_REACHED = "the target has no kernel for it", "no call reached it with finite values"


def explain_layer(
    chosen: Option, options: Sequence[Option], knapsack: Knapsack, scheme: Precision | None, has_kernel: bool
) -> LayerFacts:
    better = [each for each in options if knapsack.objective(each) < knapsack.objective(chosen)]
    next_best = min(better, key=lambda option: option.variance, default=None)
    is_float = chosen.precision is Precision.FLOAT
    if len(options) == 1:
        reason = _NOT_REACHED if has_kernel else _NO_KERNEL
    elif chosen.precision is scheme:
        reason = "the scheme asks for it"
    elif scheme and any(each.bytes < chosen.bytes for each in options):
        reason = "it is among the layers that matter most"
    elif scheme:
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
    return f"Most at fault: {', '.join(shares)}. " if total else ""


def why_no_layer_changes(
    precisions: Mapping[Layer, Sequence[Precision]], refused: Mapping[Node, str], scheme: Precision
) -> str:
    """Return each reason once, with the first layer that has it."""
    reasons = [(name_for(node), reason) for node, reason in refused.items()]
    for layer, coarser in precisions.items():
        is_out_of_range = scheme is Precision.WEIGHT_FLOAT16 and not layer.fits_float16
        lack = "its weights are outside float16's range" if is_out_of_range else _NO_KERNEL
        reasons.append((layer.name, _NOT_REACHED if coarser else lack))
    if not reasons:
        return "The program has no linear layer, convolution or embedding with constant float weights."
    counts, first = (
        Counter(reason for _, reason in reasons),
        {reason: name for name, reason in reversed(reasons)},
    )
    return " ".join(
        f"For {first[reason]}{f' and {count - 1} more' if count > 1 else ''}, {reason}."
        for reason, count in counts.most_common(_BLAMED)
    )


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
