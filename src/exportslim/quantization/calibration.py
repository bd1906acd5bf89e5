"""One pass over the calls that gives every layer's statistics and sensitivity.

For a random vector ``v`` of signs, the gradient ``g`` of ``v . outputs`` at a tensor says what a small
change ``d`` there does: the mean of ``(g . d)^2`` is the squared change in the outputs. So one backward
pass a call estimates the error of rounding each layer. A layer's statistics are updated as that pass reaches
it, and its gradients and activations are freed at once.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate

from exportslim.errors import is_out_of_memory, summary_of
from exportslim.graph.nodes import dtype_of, is_tensor, name_of, operator_of, source_of
from exportslim.graph.origins import blank_like
from exportslim.ops.families import COPIES
from exportslim.ops.half import HALVES, is_widening
from exportslim.quantization.bounded import BoundedExecution
from exportslim.quantization.divergence import fisher_probe, logits_in
from exportslim.quantization.fast_products import fast_products
from exportslim.quantization.half_weights import widening_by_blocks
from exportslim.quantization.integer_regions import Ranges
from exportslim.quantization.layers import Layer
from exportslim.quantization.statistics import LookupStatistics, ProductStatistics
from exportslim.resources import release_freed_memory
from exportslim.spooling import LARGE
from exportslim.verification.calls import Call

_CALLS_A_RELEASE = 4  # The call after a release of freed memory has to fault its pages in again.


@dataclass(eq=False)
class _Tap:
    """A value that one call computed, and for a layer its input, until their gradients have come."""

    node: Node
    result: Tensor
    source: Tensor | None = None
    at_result: Tensor | None = None
    at_source: Tensor | None = None


class Calibration:
    """Takes the calls in the order of use.

    Attributes:
        remarks: What made the estimates coarser.
    """

    def __init__(
        self,
        execution: BoundedExecution,
        layers: Collection[Layer],
        ranges: Ranges,
        output_norms: Mapping[tuple[str, int], float] | None,
        calls: int,
    ):
        """``output_norms`` has that of each float output, by method and position, over all ``calls``.

        None means that the error is the KL divergence of the first output.
        """
        self.generator = torch.Generator().manual_seed(0)
        self._is_large = sum(layer.weight.numel() for layer in layers) >= LARGE
        self.products = {
            layer: ProductStatistics(layer, self.generator, self._is_large)
            for layer in layers
            if layer.products
        }
        self.lookups = {
            layer: LookupStatistics(layer) for layer in layers if any(site.is_lookup for site in layer.sites)
        }
        self.ranges = ranges
        self.remarks: set[str] = set()
        self._execution, self._output_norms, self._calls = execution, output_norms, calls
        self._sites = {site.node: (layer, site) for layer in layers for site in layer.sites}
        self._anchor = torch.tensor(-0.0, requires_grad=True)  # adding it changes no value
        self._taps: dict[int, _Tap] = {}  # Those that nothing was learnt from yet, by number.
        self._is_learning, self._added = False, 0
        # A language model's statistics are far noisier than bfloat16, and its products take most of the time.
        self._products = fast_products if output_norms is None else contextlib.nullcontext
        self._state_sensitivity: dict[str, float] = {}
        # After a fork, autograd's threads would race to rebuild torch's thread pool, and abort.
        torch.set_num_threads(torch.get_num_threads())

    def skip(self, call: Call) -> None:
        """Let a call move the state on, and learn nothing from it."""
        if self._execution.state:
            self._execution.run(call, widening_by_blocks)

    def add(self, call: Call) -> None:
        state = self._execution.state
        before = {name: self._tracked(x) for name, x in state.items() if x.is_floating_point()}
        state.update(before)
        with torch.enable_grad(), self._products():
            outputs = self._execution.run(call, self._watch)
        probes = self._output_probes(call.method, outputs)
        felt = [name for name in before if name in self._state_sensitivity]
        probes += [(state[name], self._state_probe(name, before[name], state[name])) for name in felt]
        state.update({name: x.detach() for name, x in state.items()})

        for name in list(before):  # The backward pass needs no old value, so each is freed here.
            before.pop(name).register_hook(functools.partial(self._note_state_gradient, name))
        with self._products():
            self._propagate(probes)
        for number in reversed(list(self._taps)):  # Autograd did not reach these.
            self._learn(self._taps.pop(number))
        self._added += 1
        if self._is_large and (self._added % _CALLS_A_RELEASE == 0 or self._added == self._calls):
            release_freed_memory()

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
        elif _only_rounds(node):  # Small gradients would vanish in float16.
            return args[0]
        result = widening_by_blocks(node, args, kwargs, run)
        if source is None and node not in self.ranges.observed:
            return result
        result = result if result.requires_grad else self._tracked(result)
        self._tap(node, result, source)
        return result

    def _tap(self, node: Node, result: Tensor, source: Tensor | None) -> None:
        number = len(self._taps)
        self._taps[number] = _Tap(node, result.detach(), None if source is None else source.detach())
        # A layer's own input has no other reader, so its gradient comes right after that of the result.
        waits = source is not None and source.requires_grad
        if result.requires_grad:
            result.register_hook(functools.partial(self._note_gradient, number, "at_result", not waits))
        if source is not None and waits:
            source.register_hook(functools.partial(self._note_gradient, number, "at_source", True))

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
        share = self._state_sensitivity[name] / max(int(written.sum()), 1)
        return blank_like(new).masked_scatter_(written, self._signs(new[written]) * math.sqrt(share))

    def _propagate(self, probes: list[tuple[Tensor, Tensor]]) -> None:
        """Run the backward pass. Every tap depends on the anchor, so the pass reaches all that it can."""
        if not (probes := [(output, probe) for output, probe in probes if output.requires_grad]):
            return
        outputs, directions = zip(*probes, strict=True)
        try:
            torch.autograd.grad(outputs, self._anchor, directions, allow_unused=True)
        except RuntimeError as error:  # an operator without a derivative, or a write to a saved value
            if self._is_learning or is_out_of_memory(error):
                raise
            self.remarks.add(f"Each layer's error was estimated at its own result: {summary_of(error)}.")

    def _note_gradient(self, number: int, field: str, is_last: bool, gradient: Tensor | None) -> None:
        setattr(self._taps[number], field, gradient if _is_usable(gradient) else None)
        if is_last:
            self._is_learning = True
            self._learn(self._taps.pop(number))
            self._is_learning = False

    def _note_state_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and _is_usable(gradient):
            self._state_sensitivity[name] = float(gradient.norm()) ** 2

    def _learn(self, tap: _Tap) -> None:
        if not tap.result.numel():
            return
        at_result, at_source = tap.at_result, tap.at_source
        if at_result is None:
            at_result = self._as_an_output(tap.result)
        if tap.node in self.ranges.observed:
            self.ranges[tap.node].add(tap.result, at_result)
        if tap.source is None:
            return
        layer, site = self._sites[tap.node]
        if site.is_lookup:
            self.lookups[layer].add(tap.source, at_result)
            return
        if at_source is None:
            at_source = (
                self._as_an_output(tap.source) if site.is_convolution else at_result @ site.weight.float()
            )
        self.products[layer].add(site, tap.source, at_source, at_result)

    def _as_an_output(self, value: Tensor) -> Tensor:
        """Return a stand-in for the gradient at a value that autograd does not reach."""
        return self._signs(value) / ((float(value.norm()) or math.inf) * math.sqrt(self._calls))


def _is_usable(gradient: Tensor | None) -> bool:
    return gradient is not None and 0 < float(gradient.norm()) < math.inf


def _only_rounds(node: Node) -> bool:
    """Whether the call casts float32 to 16 bits, and the result is only returned or cast back."""
    is_cast = name_of(node) in COPIES and is_tensor(node) and dtype_of(node) in HALVES
    is_narrowing = is_cast and dtype_of(source_of(node)) == torch.float32
    return is_narrowing and all(user.op == "output" or is_widening(user) for user in node.users)


def _stops_gradients(node: Node) -> bool:
    """Control flow and custom operators may have no derivative, or a costly one."""
    return getattr(operator_of(node) or node.target, "namespace", "aten") != "aten"
