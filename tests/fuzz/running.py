"""Exporting a program's text, and watching what a call of an exported program does."""

import copy
import importlib.util
from dataclasses import dataclass

import torch
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind

from exportslim.graph.nodes import placeholders, shape_of
from exportslim.graph.sizes import is_static
from tests.fuzz.vocabulary import SIZES, namespace
from tests.kit import Model

HAS_EXECUTORCH = importlib.util.find_spec("executorch") is not None


class Case:
    def __init__(self, text):
        self.names = namespace()
        exec(text, self.names)
        self.target, self.follow_up, self.exact = (self.names[n] for n in ("target", "follow_up", "exact"))
        self.dialect = (
            self.names["dialect"] if HAS_EXECUTORCH else self.names["dialect"].replace("edge", "core")
        )
        bounds = {name: [sizes[name] for sizes in SIZES] for name in SIZES[0]}
        dims = {name: Dim(name, min=min(sizes), max=max(sizes)) for name, sizes in bounds.items()}
        self.dynamic_axes = tuple(axes or None for axes in self.names["dynamic_axes"](**dims))
        self.is_dynamic = any(self.dynamic_axes)
        self.calls = range(3 if self.is_dynamic else 2)

    def inputs(self, call):
        return tuple(self.names["inputs"](100 * call, **SIZES[call]))

    def is_as_dynamic_as_asked(self, program):
        given = [x for x in placeholders(program.graph) if x.name in program.graph_signature.user_inputs]
        asked = zip(given, self.dynamic_axes, strict=True)
        return not any(is_static(shape_of(x)[dim]) for x, axes in asked for dim in axes or ())

    def export(self):
        state, forward = self.names["state"], self.names["forward"]
        model = Model(
            lambda m, *xs: forward(*xs, *(getattr(m, name) for name in state)), **copy.deepcopy(state)
        )
        dynamic = (self.dynamic_axes,) if self.is_dynamic else None
        program = torch.export.export(model, self.inputs(0), dynamic_shapes=dynamic)
        if self.dialect == "edge":
            from executorch.exir import EdgeCompileConfig, to_edge

            return to_edge(
                program, compile_config=EdgeCompileConfig(_check_ir_validity=False)
            ).exported_program()
        return program.run_decompositions() if self.dialect == "core" else program


@dataclass
class Observation:
    outputs: list
    inputs: dict  # after the call, by name
    state: dict


def observe(program, inputs):
    """One call, on a copy of the state. It shares no code with ``verify``, which is tested too."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants}
    state = {
        spec.target: stored[spec.target].detach().clone() for spec in signature.input_specs if spec.target
    }
    given = dict(zip(signature.user_inputs, inputs, strict=True))
    flat = [
        given[s.arg.name] if s.kind is InputKind.USER_INPUT else state[s.target]
        for s in signature.input_specs
    ]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        results = program.graph_module(*flat)
    written, outputs = {}, []
    for spec, result in zip(signature.output_specs, results, strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            outputs.append(written.get(spec.arg.name, result))
        else:  # as in ``program.module()``, the tensor that is written stands for its new value
            written[spec.arg.name] = (given | state)[spec.target].copy_(result)
    return Observation(outputs, given, state)
