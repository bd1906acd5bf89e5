"""What each layer could be: its precisions on a target, each with its time, size and error."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch.fx import Graph, Node

from exportslim.analysis.costs import Costs
from exportslim.backends.quantization import Precision, Quantization
from exportslim.graph import sizes
from exportslim.graph.nodes import shape_of
from exportslim.ops.work import Kind, Work, work_of
from exportslim.quantization.calibration import Calibration
from exportslim.quantization.holdout import Calls
from exportslim.quantization.integer_regions import Ranges, result_of
from exportslim.quantization.layers import Layer, Site, affine_arguments
from exportslim.quantization.methods import Method
from exportslim.quantization.rounding import GROUP_SIZE
from exportslim.quantization.sensitivity import DYNAMIC_PRECISIONS, Sensitivity, Smoothing
from exportslim.quantization.smoothing import best_smoothing

# What a layer gets under a named scheme: the first of these that the target has for it.
FALLBACKS = {
    Precision.WEIGHT_FLOAT16: (Precision.WEIGHT_FLOAT16,),
    Precision.WEIGHT_INT8: (Precision.WEIGHT_INT8,),
    Precision.DYNAMIC_INT8: (Precision.DYNAMIC_INT8, Precision.WEIGHT_INT8),
    Precision.STATIC_INT8: (Precision.STATIC_INT8, Precision.DYNAMIC_INT8, Precision.WEIGHT_INT8),
    Precision.INT4: (Precision.INT4, Precision.DYNAMIC_INT8, Precision.WEIGHT_INT8),
}
_CLEARLY_FASTER = 0.9


@dataclass(frozen=True, eq=False)
class Option:
    """One form of one layer. ``variance`` is the squared relative error that it adds to the outputs."""

    layer: Layer
    precision: Precision
    time: float
    bytes: float
    variance: float = 0
    smoothing: Smoothing | None = None


class Estimates:
    """The time of the layers in each precision, in the target's unit, for the mix of methods in ``calls``."""

    def __init__(
        self, methods: Sequence[Method], calls: Calls, layers: Collection[Layer], quantization: Quantization
    ):
        self._quantization = quantization
        sites = {site.node: site for layer in layers for site in layer.sites}
        self._readers = Counter(site.input for site in sites.values())
        self._frequency: dict[Graph, float] = {}
        # How many of smoothing's passes the node before a layer takes into its own constants.
        self._folded: Counter[Node] = Counter()
        for method in methods:
            editor, costs = method.editor, Costs(method.editor, self._in_float)
            used = [call.method for call in calls.all] or [each.name for each in methods]
            share = used.count(method.name) / len(used)
            self._frequency |= {each.graph: share * costs.frequency(each.graph) for each in editor.modules()}
            for node in method.nodes:
                if 0 < self._readers[node] == len(node.users):
                    self._folded[node] = len(affine_arguments(editor, node))
        nodes = [node for method in methods for node in method.nodes]
        products = [site for site in sites.values() if not site.is_lookup]
        self._all_static = Ranges(nodes, products, quantization.integer_operators)
        others = ((node, work_of(node)) for node in nodes if node not in sites)
        self.other_time = sum(self._frequency[node.graph] * self._in_float(w) for node, w in others if w)

    def precisions(self, layer: Layer) -> list[Precision]:
        """Return those other than float that the target can run the layer in."""
        if self._quantization.quantizer:
            found = [Precision.STATIC_INT8] if layer.products else []
        elif not layer.products:
            found = [Precision.WEIGHT_FLOAT16, Precision.WEIGHT_INT8, Precision.INT4]
        elif layer.is_convolution:
            found = [each for each in FALLBACKS if each is not Precision.INT4]
        else:
            found = list(FALLBACKS)
        if any(site.is_lookup for site in layer.sites) and not self._quantization.quantizer:
            found = [each for each in found if _rows_in(each) in self._quantization.lookups]
        if layer.matrix.shape[1] % GROUP_SIZE:
            found = [precision for precision in found if precision is not Precision.INT4]
        if not layer.fits_float16:
            found = [precision for precision in found if precision is not Precision.WEIGHT_FLOAT16]
        return [
            each for each in found if all(self._kernel(site, each) is not None for site in layer.products)
        ]

    def time(self, layer: Layer, precision: Precision, smoothing: Smoothing | None = None) -> float:
        return sum(
            self._frequency[site.node.graph] * self._of_site(site, precision, smoothing)
            for site in layer.sites
        )

    def is_chained(self, layer: Layer) -> bool:
        """Whether the layer would take integers from another static layer, or hand them to one."""
        return any(self._takes_integers(site) or self._hands_on_integers(site) for site in layer.products)

    def _takes_integers(self, site: Site) -> bool:
        return site.input in self._all_static.results

    def _hands_on_integers(self, site: Site) -> bool:
        return self._all_static.operations.issuperset(result_of(site.node).users)

    def _of_site(self, site: Site, precision: Precision, smoothing: Smoothing | None) -> float:
        if site.is_lookup:
            return self._pass_over(site.node) * (1 if precision is Precision.FLOAT else 2)
        before = after = 0  # passes over the input and over the result
        if precision in DYNAMIC_PRECISIONS:
            before = 1
        elif precision is Precision.STATIC_INT8 and not self._quantization.quantizer:
            before, after = not self._takes_integers(site), not self._hands_on_integers(site)
        if smoothing:
            before += max((1 if smoothing.shifts is None else 2) - self._folded[site.input], 0)
        shared = before * self._pass_over(site.input) / self._readers[site.input]
        return shared + (self._kernel(site, precision) or 0) + after * self._pass_over(site.node)

    def _kernel(self, site: Site, precision: Precision) -> float | None:
        work = work_of(site.node)
        assert work
        return self._quantization.cost(work, precision, site.weight.numel())

    def _pass_over(self, tensor: Node) -> float:
        count = sizes.hinted_numel(shape_of(tensor))
        return self._in_float(Work(Kind.ELEMENTWISE, "mul", torch.float32, count, count * 4, count))

    def _in_float(self, work: Work) -> float:
        return self._quantization.cost(work, Precision.FLOAT, 0) or 0


def _rows_in(precision: Precision) -> Precision:
    """Return how a lookup reads a table that its products read in this precision."""
    return precision if precision in (Precision.INT4, Precision.WEIGHT_FLOAT16) else Precision.WEIGHT_INT8


def bytes_of(layer: Layer, precision: Precision) -> float:
    count = layer.weight.numel()
    if precision is Precision.INT4:
        return count / 2 + count / GROUP_SIZE * 2
    if precision is Precision.WEIGHT_FLOAT16:
        return count * 2
    return layer.weight.nbytes if precision is Precision.FLOAT else count + len(layer.weight) * 4


def worth_trying(
    layer: Layer, estimates: Estimates, scheme: Precision | None, prefer: str, spares: bool
) -> list[Precision]:
    """Return the precisions to estimate. A coarser one must buy what the user prefers."""
    possible = estimates.precisions(layer)
    if scheme:
        return [precision for precision in FALLBACKS[scheme] if precision in possible][: 2 if spares else 1]
    finer = next((each for each in FALLBACKS[Precision.DYNAMIC_INT8] if each in possible), None)
    if finer is None:
        return possible
    to_beat = _CLEARLY_FASTER * estimates.time(layer, finer)
    is_useful = {
        Precision.STATIC_INT8: estimates.is_chained(layer) or finer is Precision.WEIGHT_INT8,
        Precision.INT4: prefer == "size" or estimates.time(layer, Precision.INT4) < to_beat,
    }
    return [each for each in possible if is_useful.get(each, True)]


def options_of(
    precisions: Mapping[Layer, Sequence[Precision]], estimates: Estimates, calibration: Calibration
) -> Iterator[tuple[Layer, list[Option]]]:
    """Yield each layer's options, float first. Layers that read the same inputs come together."""
    siblings: dict[object, list[Layer]] = defaultdict(list)
    for layer in precisions:
        siblings[frozenset(site.input for site in layer.products) or layer].append(layer)
    for layers in siblings.values():
        known = {layer: each for layer in layers if (each := Sensitivity(layer, calibration)).is_known}
        smoothable = {layer: each for layer, each in known.items() if each.can_be_smoothed}
        smoothings = {
            precision: best_smoothing(readers, precision)
            for precision in DYNAMIC_PRECISIONS
            if (readers := [each for layer, each in smoothable.items() if precision in precisions[layer]])
        }
        for layer in layers:
            forms: list[tuple[Precision, Smoothing | None]] = [(Precision.FLOAT, None)]
            for precision in precisions[layer] if layer in known else ():
                if precision is not Precision.STATIC_INT8 or _has_ranges(layer, calibration.ranges):
                    smoothing = smoothings.get(precision) if layer in smoothable else None
                    forms += [(precision, each) for each in dict.fromkeys([None, smoothing])]
            yield layer, [_option(layer, *form, estimates, known.get(layer)) for form in forms]


def uncalibrated_options_of(
    precisions: Mapping[Layer, Sequence[Precision]], estimates: Estimates
) -> Iterator[tuple[Layer, list[Option]]]:
    """Yield each layer's options, float first, with no estimate of their errors."""
    for layer, coarser in precisions.items():
        yield layer, [_option(layer, each, None, estimates, None) for each in (Precision.FLOAT, *coarser)]


def _has_ranges(layer: Layer, ranges: Ranges) -> bool:
    return all(each.is_known for site in layer.products for each in ranges.around(site))


def _option(
    layer: Layer,
    precision: Precision,
    smoothing: Smoothing | None,
    estimates: Estimates,
    sensitivity: Sensitivity | None,
) -> Option:
    variance = (
        sensitivity.variance(precision, smoothing) if sensitivity and precision is not Precision.FLOAT else 0
    )
    time = estimates.time(layer, precision, smoothing)
    return Option(layer, precision, time, bytes_of(layer, precision), variance, smoothing)
