"""Tidying a subgraph where its fragments meet."""

import collections
from dataclasses import replace

import torch

from exportslim.backends.xnnpack.subgraph import Operation, Subgraph, Value
from exportslim.graph import sizes

_CLAMPING = frozenset(
    {"Add", "Subtract", "Multiply", "Div", "Clamp", "FullyConnected", "Conv2d", "DepthwiseConv2d"}
    | {"ConvTranspose2d", "MaxPooling2d", "AvgPooling2d"}
)


def simplified(subgraph: Subgraph) -> Subgraph:
    """Return the subgraph with runs of like movements and of clamps composed, and each output its own."""
    readers = collections.Counter(
        [*subgraph.outputs, *(x for each in subgraph.operations for x in each.inputs)]
    )
    producers: dict[Value, Operation] = {}
    equals: dict[Value, Value] = {}
    forms: dict[tuple[object, ...], Value] = {}
    for operation in subgraph.operations:
        operation = replace(operation, inputs=[equals.get(x, x) for x in operation.inputs])
        if earlier := producers.get(operation.inputs[0]):
            operation = _composed(earlier, operation, is_shared=readers[earlier.output] > 1)
        x, result = operation.inputs[0], operation.output
        equal = x if _changes_nothing(operation) else result
        if operation.kind == "Convert":
            equal = forms.setdefault((x, result.dtype, result.quantization), result)
        elif operation.kind == "StaticReshape" and equal is result:
            # Only a tensor's sole reader reshapes it in place, so equal reshapes would each make a copy.
            equal = forms.setdefault((x, *operation.attributes["new_shape"]), result)
        if equal is result:
            producers[result] = operation
        else:
            equals[result] = equal
            readers[equal] += readers[result]
    outputs = [equals.get(x, x) for x in subgraph.outputs]
    operations = _with_factors_apart(_with_paddings_shielded(_live(list(producers.values()), outputs)))
    return _with_own_outputs(Subgraph(subgraph.inputs, operations, outputs))


def _composed(first: Operation, second: Operation, is_shared: bool) -> Operation:
    if first.kind == second.kind == "StaticTranspose":
        order = [first.attributes["perm"][dim] for dim in second.attributes["perm"]]
        return replace(second, inputs=first.inputs, attributes={**second.attributes, "perm": order})
    if first.kind == second.kind == "StaticReshape":
        return replace(second, inputs=first.inputs)
    if first.kind == second.kind == "StaticSlice" and not is_shared:
        outer, inner = first.attributes["offsets"], second.attributes["offsets"]
        offsets = [a + b for a, b in zip(outer, inner, strict=True)]
        return replace(second, inputs=first.inputs, attributes={**second.attributes, "offsets": offsets})
    if second.kind == "Clamp" and first.kind in _CLAMPING and not is_shared:
        low, high = (min(max(bound, second.bounds[0]), second.bounds[1]) for bound in first.bounds)
        if low < high or first.kind == "Clamp":
            return replace(first, output=second.output, bounds=(low, high))
        # XNNPACK would fuse ranges that do not meet into an empty one.
        return replace(second, bounds=(low, high))
    return second


def _changes_nothing(operation: Operation) -> bool:
    if operation.kind == "StaticTranspose":
        return operation.attributes["perm"] == sorted(operation.attributes["perm"])
    return operation.kind == "StaticReshape" and sizes.same_shape(
        operation.inputs[0].shape, operation.output.shape
    )


def _live(operations: list[Operation], outputs: list[Value]) -> list[Operation]:
    needed, live = set(outputs), []
    for operation in reversed(operations):
        if operation.output in needed:
            live.append(operation)
            needed.update(operation.inputs)
    return live[::-1]


def _with_paddings_shielded(operations: list[Operation]) -> list[Operation]:
    """Put the maximum of a tensor with itself before each padding with a value, where there is float16.

    Without float16 arithmetic, XNNPACK widens the graph. It then takes the float32 value of a padding for a
    float16 one, unless arithmetic lies between that padding and the widened operations.
    """
    if not any(x.dtype == torch.float16 for each in operations for x in each.inputs):
        return operations
    shielded = []
    for operation in operations:
        if operation.attributes.get("padding_value"):
            same = replace(operation.inputs[0])
            shielded.append(Operation("Maximum", operation.inputs * 2, same))
            operation = replace(operation, inputs=[same])
        shielded.append(operation)
    return shielded


def _with_factors_apart(operations: list[Operation]) -> list[Operation]:
    """Repeat a transpose whose result is both factors of a product.

    XNNPACK folds a transpose of the second factor into the product, and overlooks that the first reads it.
    """
    transposes = {each.output: each for each in operations if each.kind == "StaticTranspose"}
    apart = []
    for operation in operations:
        first = operation.inputs[0]
        if operation.kind == "BatchMatrixMultiply" and first in transposes and operation.inputs[1] is first:
            apart.append(replace(transposes[first], output=(second := replace(first))))
            operation = replace(operation, inputs=[first, second])
        apart.append(operation)
    return apart


def _with_own_outputs(subgraph: Subgraph) -> Subgraph:
    """Copy each output that is already an argument, since a value has one place among them."""
    placed = set(subgraph.inputs)
    for index, output in enumerate(subgraph.outputs):
        if output in placed:
            subgraph.outputs[index] = replace(output)
            subgraph.operations.append(Operation("Copy", [output], subgraph.outputs[index]))
        placed.add(output)
    return subgraph
