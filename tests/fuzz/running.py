"""Exporting a program's text, and watching what a call of an exported program does."""

import contextlib
import copy
import importlib.util
import warnings
from dataclasses import dataclass

import torch
from torch._export.verifier import SpecViolationError
from torch.export import Dim
from torch.export.graph_signature import InputKind, OutputKind

from exportslim.graph.nodes import placeholders, shape_of
from exportslim.graph.sizes import is_static
from tests.fuzz.vocabulary import SIZES, Precision, namespace, scope_of
from tests.kit import Model, export

HAS_EXECUTORCH = importlib.util.find_spec("executorch") is not None
# What torch raises for a program that it cannot export, decompose, save or run.
TORCH_ERRORS = (RuntimeError, AssertionError, ValueError, LookupError, TypeError, SpecViolationError)
TORCH_ERRORS += (SyntaxError, NameError)  # in the code that it generates
_TOLERANCE = 2e-3  # rounded values are at most 64, and a wrong element is off by about a quarter


class Refused(Exception):
    """Torch cannot export or run the program, so it tests nothing."""


@contextlib.contextmanager
def left_to_torch():
    """Marks steps in which exportslim has no part."""
    try:
        yield
    except TORCH_ERRORS as error:
        raise Refused(error) from error


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        yield


class Case:
    def __init__(self, text):
        self.names = names = namespace()
        exec(text, names)
        self.target, self.follow_up, self.quantizer = names["target"], names["follow_up"], names["quantizer"]
        self.scheme = None if self.quantizer in ("static", "dynamic") else self.quantizer  # for quantize
        self.precisions = names["precisions"]  # of each output, by method
        self.dialect = names["dialect"] if HAS_EXECUTORCH else names["dialect"].replace("edge", "core")
        bounds = {name: [sizes[name] for sizes in SIZES] for name in SIZES[0]}
        dims = {name: Dim(name, min=min(sizes), max=max(sizes)) for name, sizes in bounds.items()}
        self.dynamic_axes = tuple(axes or None for axes in names["dynamic_axes"](**dims))
        self.is_dynamic = any(self.dynamic_axes)
        self.calls = range(3 if self.is_dynamic else 2)

    def inputs(self, call):
        return tuple(self.names["inputs"](**scope_of(call, call == self.calls[-1])))

    def _is_as_dynamic_as_asked(self, program):
        given = [x for x in placeholders(program.graph) if x.name in program.graph_signature.user_inputs]
        asked = zip(given, self.dynamic_axes, strict=True)
        return not any(is_static(shape_of(x)[dim]) for x, axes in asked for dim in axes or ())

    def model(self, method="forward"):
        state, function = self.names["state"], self.names[method]
        body = lambda m, *xs: function(*xs, *(getattr(m, name) for name in state))
        return Model(body, **copy.deepcopy(state))

    def export(self, method="forward", dialect=None):
        dynamic = self.dynamic_axes if self.is_dynamic else None
        program = export(
            self.model(method), *self.inputs(0), dialect=dialect or self.dialect, dynamic=dynamic
        )
        assert self._is_as_dynamic_as_asked(program), "decomposing fixed a dynamic size"
        return program

    def quantize(self, program):
        """The program as torchao's PT2E leaves it for XNNPACK, calibrated on the case's calls."""
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        is_dynamic = self.quantizer == "dynamic"
        config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_dynamic=is_dynamic)
        module = copy.deepcopy(program.module(check_guards=False))
        observed = prepare_pt2e(module, xnnpack.XNNPACKQuantizer().set_global(config))
        for call in self.calls:
            observed(*self.inputs(call))
        dynamic = self.dynamic_axes if self.is_dynamic else None
        try:
            converted = convert_pt2e(observed)
        except Exception as error:  # Torch's pass manager hides the type of torchao's own failures.
            raise Refused(error) from error
        quantized = torch.export.export(converted, self.inputs(0), dynamic_shapes=dynamic)
        observe_calls(self, quantized)
        return quantized


@dataclass
class Observation:
    outputs: list
    inputs: dict  # after the call, by name
    state: dict


def observe_calls(case, program):
    """Each call starts from the state that the one before left."""
    seen = []
    for call in case.calls:
        seen.append(observe(program, case.inputs(call), seen[-1].state if seen else {}))
    return seen


def observe(program, inputs, state):
    """One call, on a copy of the state. It shares no code with ``verify``, which is tested too."""
    signature, stored = program.graph_signature, {**program.state_dict, **program.constants, **state}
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


def equal(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def same_values(old, new, precision, what):
    tolerance = 0 if precision >= Precision.UNSIGNED else _TOLERANCE
    assert (old.shape, old.dtype) == (new.shape, new.dtype), f"{what} has another shape or dtype: {new.shape}"
    wrong = (
        ~torch.isclose(new, old, rtol=0, atol=tolerance, equal_nan=True) if tolerance else ~equal(new, old)
    )
    examples = f"{old[wrong][:4].tolist()} became {new[wrong][:4].tolist()}"
    assert not wrong.any(), f"{what} differs in {int(wrong.sum())} of {old.numel()} elements: {examples}"
    if precision is Precision.BITWISE and old.is_floating_point():
        assert torch.equal(old.signbit()[old == 0], new.signbit()[old == 0]), (
            f"{what} has other signs of zero"
        )
