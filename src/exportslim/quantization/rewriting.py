"""Writing a plan into the graph, in the operators and patterns of PT2E.

dynamic  x -> choose_qparams -> quantize_per_token -> dequantize_per_token -> linear
         x -> choose_qparams -> quantize_per_tensor -> dequantize_per_tensor -> convolution
static   x -> quantize_per_tensor -> dequantize_per_tensor -> operator -> [clamp] -> quantize -> dequantize
weights  codes -> dequantize_per_channel, or dequantize_per_channel_group -> operator
         float16 weights -> cast to float32 -> operator
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # noqa: F401 (defines the quantized operators)
from torch import Tensor
from torch.export import ExportedProgram
from torch.fx import Node

from exportslim.backends.quantization import Precision
from exportslim.backends.target import GENERIC
from exportslim.driver.context import Context
from exportslim.graph.builder import Builder
from exportslim.graph.nodes import arguments, name_of
from exportslim.lowering.precision.tables import has_lookup_in_widened_table, with_rows_widened
from exportslim.passes.dce import eliminate_dead_code
from exportslim.quantization.calibration import Calibration
from exportslim.quantization.integer_regions import SMALLEST_STEP, Ranges, integer_operations, result_of
from exportslim.quantization.layers import Site, affine_arguments
from exportslim.quantization.methods import Method
from exportslim.quantization.options import Option
from exportslim.quantization.progress import Progress
from exportslim.quantization.rounding import GROUP_SIZE, limits_of
from exportslim.quantization.search import Plan
from exportslim.quantization.sensitivity import DYNAMIC_PRECISIONS, Smoothing
from exportslim.quantization.weights import QuantizedWeight, quantized_weight
from exportslim.spooling import LARGE
from exportslim.verification.execution import Programs

aten, decomposed = torch.ops.aten, torch.ops.quantized_decomposed

_INT8 = (-128, 127, torch.int8)

_Sites = Mapping[Node, tuple[Site, Option]]


class Rewriter:
    """Makes the methods for each plan. All read the same rounded weights."""

    def __init__(
        self,
        methods: Sequence[Method],
        calibration: Calibration,
        operators: Collection[str],
        progress: Progress,
    ):
        self._methods, self._calibration, self._operators = methods, calibration, operators
        self._progress = progress
        self._weights: dict[Option, QuantizedWeight] = {}

    def __call__(self, plan: Plan) -> Programs:
        chosen = [option for option in plan.values() if option.precision is not Precision.FLOAT]
        self._round([option for option in chosen if option.precision is not Precision.WEIGHT_FLOAT16])
        sites = {site.node: (site, option) for option in chosen for site in option.layer.sites}
        return {method.name: self._rewritten(method, sites) for method in self._methods}

    def _round(self, options: Sequence[Option]) -> None:
        """Round the weights that the last plan did not have. Those of a large model wait on disk."""
        self._weights = {option: self._weights[option] for option in options if option in self._weights}
        is_large = sum(option.layer.weight.numel() for option in options) >= LARGE
        missing = [option for option in options if option not in self._weights]
        for _, option in self._progress.track("Rounding weights", missing):
            weight = quantized_weight(option, self._calibration)
            self._weights[option] = weight.spooled() if is_large else weight

    def _rewritten(self, method: Method, sites: _Sites) -> ExportedProgram:
        static = {
            node
            for node, (site, option) in sites.items()
            if option.precision is Precision.STATIC_INT8 and not site.is_lookup
        }
        integer = set(integer_operations(method.nodes, static, self._operators))
        edit = _Edit(method, sites, self._calibration.ranges)
        for node in method.nodes:
            if node in sites:
                site, option = sites[node]
                if option.precision is Precision.WEIGHT_FLOAT16:
                    edit.halve_site(site)
                else:
                    edit.quantize_site(site, option, self._weights[option])
            if node in integer:
                edit.quantize_result(result_of(node))
        eliminate_dead_code(Context(edit.editor, GENERIC))  # the float weights above all
        program = edit.editor.finish_program()
        return (
            with_rows_widened(method.editor_of(program)) if has_lookup_in_widened_table(program) else program
        )


class _Edit:
    """One new copy of the graph. Its methods take the calibrated graph's nodes, in order."""

    def __init__(self, method: Method, sites: _Sites, ranges: Ranges):
        self.editor, self._copies = method.copy()
        self._sites, self._ranges = sites, ranges
        self._integers: set[Node] = set()
        self._shared: dict[object, Any] = {}  # what several readers of one input have in common

    def halve_site(self, site: Site) -> None:
        old = self._copies[site.node]
        build = Builder(self.editor, old)
        weight = build.cast(build.constant(site.weight.half()), torch.float32)
        if site.is_lookup or site.is_convolution or name_of(old) == "linear":
            new = build.rebuild(old, {"weight": weight})
        else:
            bias = None if site.bias is None else build.constant(site.bias)
            new = build.call(aten.linear.default, old.args[site.node.args.index(site.input)], weight, bias)
        self._replace(site, new)

    def quantize_site(self, site: Site, option: Option, weight: QuantizedWeight) -> None:
        old = self._copies[site.node]
        build = Builder(self.editor, old)
        source = old.args[site.node.args.index(site.input)]
        assert isinstance(source, Node)
        dequantized = self._dequantized_weight(build, site, option.precision, weight)
        if site.is_lookup:
            new = build.rebuild(old, {"weight": dequantized})
            if option.smoothing:
                new = build.call(aten.mul.Tensor, new, build.constant(1 / option.smoothing.scales))
        else:
            if option.precision in DYNAMIC_PRECISIONS and site.is_convolution:
                source = self._dynamic_image(build, site, source)
            elif option.precision in DYNAMIC_PRECISIONS:
                source = self._dynamic_input(build, site, source, option.smoothing)
            elif option.precision is Precision.STATIC_INT8 and site.input not in self._integers:
                source = self._static_input(build, site, source)
            terms = [term for term in (site.bias, weight.offset) if term is not None]
            bias = build.constant(torch.stack(terms).sum(0)) if terms else None
            if site.is_convolution or name_of(old) == "linear":
                new = build.rebuild(old, {"input": source, "weight": dequantized, "bias": bias})
            else:
                new = build.call(aten.linear.default, source, dequantized, bias)
        self._replace(site, new)

    def _replace(self, site: Site, new: Node) -> None:
        self.editor.replace(self._copies[site.node], new)
        self.editor.erase(self._copies[site.node])
        self._copies[site.node] = new

    def quantize_result(self, tensor: Node) -> None:
        """Each reader gets a dequantize of its own, so that a partitioner can take it with that reader."""
        node, parameters = self._copies[tensor], (*self._ranges[tensor].parameters, *_INT8)
        readers = list(node.users)
        codes = Builder(self.editor, node.next, node).call(
            decomposed.quantize_per_tensor.default, node, *parameters
        )
        for reader in readers:
            build = Builder(self.editor, reader, node)
            reader.replace_input_with(
                node, build.call(decomposed.dequantize_per_tensor.default, codes, *parameters)
            )
        self._integers.add(tensor)

    def _dequantized_weight(
        self, build: Builder, site: Site, precision: Precision, weight: QuantizedWeight
    ) -> Node:
        codes, steps = build.constant(weight.rounded.codes.view(site.weight.shape)), weight.rounded.steps
        limits = (*limits_of(precision), torch.int8)
        # The zero points are all zero. ExecuTorch's own partitioners want them all the same.
        if precision is Precision.INT4:
            parameters = map(build.constant, (steps, torch.zeros_like(steps, dtype=torch.int8)))
            target = decomposed.dequantize_per_channel_group.default
            return build.call(target, codes, *parameters, *limits, GROUP_SIZE, torch.float32)
        parameters = map(build.constant, (steps[:, 0], torch.zeros(len(steps), dtype=torch.int64)))
        return build.call(decomposed.dequantize_per_channel.default, codes, *parameters, 0, *limits)

    def _static_input(self, build: Builder, site: Site, source: Node) -> Node:
        parameters = (*self._ranges[site.input].parameters, *_INT8)
        if site.input not in self._shared:
            self._shared[site.input] = build.call(decomposed.quantize_per_tensor.default, source, *parameters)
        return build.call(decomposed.dequantize_per_tensor.default, self._shared[site.input], *parameters)

    def _dynamic_input(self, build: Builder, site: Site, source: Node, smoothing: Smoothing | None) -> Node:
        if (key := (site.input, smoothing)) not in self._shared:
            source = self._smoothed(build, site, source, smoothing) if smoothing else source
            chosen = build.call(decomposed.choose_qparams_per_token_asymmetric.default, source, torch.int8)
            parameters = (build.result(chosen, 0), build.result(chosen, 1), *_INT8)
            self._shared[key] = (
                build.call(decomposed.quantize_per_token.default, source, *parameters),
                *parameters,
            )
        return build.call(decomposed.dequantize_per_token.default, *self._shared[key], torch.float32)

    def _dynamic_image(self, build: Builder, site: Site, source: Node) -> Node:
        if (key := (site.input, Precision.DYNAMIC_INT8)) not in self._shared:
            chosen = build.call(
                decomposed.choose_qparams.tensor, source, -128, 127, SMALLEST_STEP, torch.int8
            )
            parameters = (build.result(chosen, 0), build.result(chosen, 1), *_INT8)
            codes = build.call(decomposed.quantize_per_tensor.tensor, source, *parameters)
            self._shared[key] = (codes, *parameters)
        return build.call(decomposed.dequantize_per_tensor.tensor, *self._shared[key])

    def _smoothed(self, build: Builder, site: Site, source: Node, smoothing: Smoothing) -> Node:
        """Return ``(source - shifts) / scales``, folded into a norm that nothing else reads."""
        factor = 1 / smoothing.scales
        offset = None if smoothing.shifts is None else -smoothing.shifts * factor
        readers = [self._sites.get(user) for user in site.input.users]
        is_alone = all(reader and reader[1].smoothing is smoothing for reader in readers)
        names = affine_arguments(self.editor, source) if is_alone else []
        if names:
            values = [self._constant(source, name) * factor for name in names]
            if len(names) > 1 and offset is not None:
                values[1], offset = values[1] + offset, None
            source = build.rebuild(source, dict(zip(names, map(build.constant, values), strict=True)))
        else:
            source = build.call(aten.mul.Tensor, source, build.constant(factor))
        return source if offset is None else build.call(aten.add.Tensor, source, build.constant(offset))

    def _constant(self, node: Node, name: str) -> Tensor:
        value = self.editor.constant(arguments(node)[name])
        assert value is not None
        return value.detach()
