"""One pass over the calls that gives every layer's statistics and sensitivity.

For a random vector ``v`` of signs, the gradient ``g`` of ``v . outputs`` at a tensor says what a small
change ``d`` there does: the mean of ``(g . d)^2`` is the squared change in the outputs. So one backward
pass a call estimates the error of rounding each layer.
"""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from exportslim.errors import summary_of
from exportslim.graph.nodes import operator_of
from exportslim.quantization.divergence import fisher_probe, logits_in
from exportslim.quantization.integer_regions import Ranges
from exportslim.quantization.layers import Layer
from exportslim.quantization.statistics import LookupStatistics, ProductStatistics
from exportslim.verification.calls import Call
from exportslim.verification.execution import Execution


@dataclass(frozen=True)
class _Tap:
    """A value that one call computed, in a form that autograd can give the gradient at."""

    node: Node
    result: Tensor
    source: Tensor | None = None  # of a layer


class Calibration:
    """Takes the calls in the order of use.

    Attributes:
        remarks: What made the estimates coarser.
    """

    def __init__(
        self,
        execution: Execution,
        layers: Collection[Layer],
        ranges: Ranges,
        output_norms: Mapping[tuple[str, int], float] | None,
        calls: int,
    ):
        """``output_norms`` has that of each float output, by method and position, over all ``calls``.

        None means that the error is the KL divergence of the first output.
        """
        self.generator = torch.Generator().manual_seed(0)
        self.products = {
            layer: ProductStatistics(layer, self.generator) for layer in layers if layer.products
        }
        self.lookups = {
            layer: LookupStatistics(layer) for layer in layers if any(site.is_lookup for site in layer.sites)
        }
        self.ranges = ranges
        self.remarks: set[str] = set()
        self._execution, self._output_norms, self._calls = execution, output_norms, calls
        self._sites = {site.node: (layer, site) for layer in layers for site in layer.sites}
        self._anchor = torch.tensor(-0.0, requires_grad=True)  # adding it changes no value
        self._taps: list[_Tap] = []
        self._state_sensitivity: dict[str, float] = {}
        # After a fork, autograd's threads would race to rebuild torch's thread pool, and abort.
        torch.set_num_threads(torch.get_num_threads())

    def skip(self, call: Call) -> None:
        """Let a call move the state on, and learn nothing from it."""
        if self._execution.state:
            self._execution.run(call.method, call.values)

    def add(self, call: Call) -> None:
        state = self._execution.state
        before = {name: self._tracked(x) for name, x in state.items() if x.is_floating_point()}
        state.update(before)
        with torch.enable_grad():
            outputs = self._execution.run(call.method, call.values, self._watch).outputs
        probes = self._output_probes(call.method, outputs)
        probes += [(state[name], self._state_probe(name, old, state[name])) for name, old in before.items()]
        state.update({name: x.detach() for name, x in state.items()})

        taps, self._taps = self._taps, []
        tapped = [x for tap in taps for x in (tap.result, tap.source) if x is not None]
        gradients = self._gradients(probes, [*tapped, *before.values()])
        for name, old in before.items():
            if old in gradients:
                self._state_sensitivity[name] = float(gradients[old].square().sum())
        with torch.no_grad():
            while taps:
                self._learn(taps.pop(), gradients)

    # ---- forward

    def _watch(self, node: Node, args: tuple, kwargs: dict[str, Any], run: Callable[..., Any]) -> Any:
        source = None
        if node in self._sites:
            site = self._sites[node][1]
            position = node.args.index(site.input)
            source = self._tracked(args[position])
            args = (*args[:position], source, *args[position + 1 :])
        elif _stops_gradients(node):
            args, kwargs = map_aggregate((args, kwargs), lambda x: x.detach() if isinstance(x, Tensor) else x)
        result = run(args, kwargs)
        if source is None and node not in self.ranges.observed:
            return result
        result = result if result.requires_grad else self._tracked(result)
        self._taps.append(_Tap(node, result, source))
        return result

    def _tracked(self, value: Tensor) -> Tensor:
        with torch.enable_grad():
            return value + self._anchor if value.is_floating_point() else value

    # ---- backward

    def _signs(self, like: Tensor) -> Tensor:
        return torch.randint(2, like.shape, generator=self.generator, dtype=like.dtype) * 2 - 1

    def _output_probes(self, method: str, outputs: list[Any]) -> list[tuple[Tensor, Tensor]]:
        if self._output_norms is None:
            logits = logits_in(outputs)
            return [(logits, fisher_probe(logits, self._signs(logits), self._calls))]
        return [
            (outputs[position], self._signs(outputs[position]) / norm)
            for (name, position), norm in self._output_norms.items()
            if name == method
        ]

    def _state_probe(self, name: str, old: Tensor, new: Tensor) -> Tensor:
        """What a call writes matters to later calls about as much as all earlier writes did to the last."""
        written = old != new
        share = self._state_sensitivity.get(name, 0) / max(int(written.sum()), 1)
        return torch.zeros_like(new).masked_scatter_(written, self._signs(new[written]) * math.sqrt(share))

    def _gradients(self, probes: list[tuple[Tensor, Tensor]], values: list[Tensor]) -> dict[Tensor, Tensor]:
        """Return the gradient at each value that has a finite one other than zero."""
        probes = [(output, probe) for output, probe in probes if output.requires_grad]
        values = [value for value in values if value.requires_grad]
        if not probes or not values:
            return {}
        outputs, directions = zip(*probes, strict=True)
        try:
            found = torch.autograd.grad(outputs, values, directions, allow_unused=True)
        except RuntimeError as error:  # an operator without a derivative, or a write to a saved value
            self.remarks.add(f"Each layer's error was estimated at its own result: {summary_of(error)}.")
            return {}
        pairs = zip(values, found, strict=True)
        return {value: g for value, g in pairs if g is not None and 0 < float(g.norm()) < math.inf}

    def _learn(self, tap: _Tap, gradients: dict[Tensor, Tensor]) -> None:
        if not tap.result.numel():
            return
        at_result = gradients.pop(tap.result, None)
        if at_result is None:
            at_result = self._as_an_output(tap.result)
        if tap.node in self.ranges.observed:
            self.ranges[tap.node].add(tap.result.detach(), at_result)
        if tap.source is None:
            return
        layer, site = self._sites[tap.node]
        if site.is_lookup:
            self.lookups[layer].add(tap.source, at_result)
            return
        at_source = gradients.pop(tap.source, None)
        if at_source is None:
            at_source = self._as_an_output(tap.source) if site.is_convolution else at_result @ site.weight
        self.products[layer].add(site, tap.source.detach(), at_source, at_result)

    def _as_an_output(self, value: Tensor) -> Tensor:
        """Return a stand-in for the gradient at a value that autograd does not reach."""
        return self._signs(value) / ((float(value.norm()) or math.inf) * math.sqrt(self._calls))


def _stops_gradients(node: Node) -> bool:
    """Control flow and custom operators may have no derivative, or a costly one."""
    return getattr(operator_of(node) or node.target, "namespace", "aten") != "aten"
