"""Writing a plan into the graph through a backend's own quantizer."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram, ShapesCollection
from torch.fx import GraphModule, Node
from torchao.quantization.pt2e.constant_fold import constant_fold
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

from exportslim.backends.quantization import MakeQuantizer, Precision
from exportslim.graph import sizes
from exportslim.graph.control_flow import nodes_at_any_depth
from exportslim.graph.nodes import attribute_of
from exportslim.ops.qdq import is_quantize
from exportslim.quantization.holdout import Calls
from exportslim.quantization.layers import Layer
from exportslim.quantization.methods import Method
from exportslim.quantization.search import Plan
from exportslim.verification.calls import declared_inputs, example_call
from exportslim.verification.execution import Execution, Programs, written_by_any
from exportslim.verification.inputs import bounds_of

# Custom metadata outlives a quantizer's own rewrites, which a node's name does not.
_LAYER = "exportslim_layer"


class QuantizerRewriter:
    """Makes the methods for each plan."""

    def __init__(self, methods: Sequence[Method], layers: Sequence[Layer], calls: Calls, make: MakeQuantizer):
        self._methods, self._layers, self._calls, self._make = methods, layers, calls, make
        self._programs = {method.name: method.program for method in methods}
        self._indices = {site.node: index for index, layer in enumerate(layers) for site in layer.products}

    def declined(self) -> set[Layer]:
        """Return the layers that the quantizer leaves in float by itself. It does not enter every body."""
        nodes = [node for each in self._methods for node in nodes_at_any_depth(self._observed(each, ()))]
        observed = [node for node in nodes if any(x.op == "call_module" for x in node.all_input_nodes)]
        return set(self._layers).difference(map(self._layer_of, observed))

    def __call__(self, plan: Plan) -> Programs:
        floats = {layer for layer, option in plan.items() if option.precision is Precision.FLOAT}
        observed = {method.name: self._observed(method, floats) for method in self._methods}
        self._calibrate(observed)
        return {method.name: self._converted(method, observed[method.name]) for method in self._methods}

    def _observed(self, method: Method, floats: Collection[Layer]) -> GraphModule:
        editor, copies = method.copy()
        for node, copy in copies.items():
            if node in self._indices:
                copy.meta["custom"] = {**copy.meta.get("custom", {}), _LAYER: self._indices[node]}
        quantizer = self._make(lambda node: self._layer_of(node) in floats)
        return prepare_pt2e(editor.finish_program().module(check_guards=False), quantizer)

    def _converted(self, method: Method, observed: GraphModule) -> ExportedProgram:
        converted = convert_pt2e(observed, fold_quantize=False)
        _fold_weights(converted, written_by_any(self._programs))
        for node in filter(self._layer_of, nodes_at_any_depth(converted)):
            node.meta["custom"] = {key: value for key, value in node.meta["custom"].items() if key != _LAYER}
        return _exported_like(method.program, converted)

    def _layer_of(self, node: Node) -> Layer | None:
        index = node.meta.get("custom", {}).get(_LAYER)
        return None if index is None else self._layers[index]

    @torch.no_grad()
    def _calibrate(self, observed: Mapping[str, GraphModule]) -> None:
        """The float methods carry the state, so that held-out calls move it on without being observed."""
        execution = Execution(self._programs)
        for index, call in enumerate(self._calls.all):
            if index not in self._calls.held_out:
                _set_state(observed[call.method], execution.state)
                arguments = map(_own_copy, call.values)
                args, kwargs = self._programs[call.method].call_spec.in_spec.unflatten(arguments)
                observed[call.method](*args, **kwargs)
            if execution.state:
                execution.run(call.method, call.values)
        for module in observed.values():
            _set_state(module, Execution(self._programs).state)


def _fold_weights(module: GraphModule, state: Collection[str]) -> None:
    """``convert_pt2e`` would take the state that only another method writes for a weight too."""
    varying: set[Node] = set()
    for node in module.graph.nodes:
        if (node.op == "get_attr" and node.target in state) or varying.intersection(node.all_input_nodes):
            varying.add(node)
    constant_fold(module, lambda node: is_quantize(node) and node not in varying)


def _set_state(module: GraphModule, state: Mapping[str, torch.Tensor]) -> None:
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in state:
            attribute_of(node).copy_(state[node.target])


def _exported_like(program: ExportedProgram, module: GraphModule) -> ExportedProgram:
    """Export a module with the inputs and the dynamic sizes of a program."""
    example = list(map(_own_copy, example_call(program).values))
    shapes = ShapesCollection()
    for value, declared in zip(example, declared_inputs(program).values(), strict=True):
        if isinstance(declared, torch.Tensor):
            bounds = {
                i: bounds_of(program, n) for i, n in enumerate(declared.shape) if not sizes.is_static(n)
            }
            shapes[value] = {axis: Dim.AUTO(min=low, max=high) for axis, (low, high) in bounds.items()}
    args, kwargs = program.call_spec.in_spec.unflatten(example)
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def _own_copy(value: Any) -> Any:
    return value.clone() if isinstance(value, torch.Tensor) else value
