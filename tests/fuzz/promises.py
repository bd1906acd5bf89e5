"""What ``optimize`` promises, checked on one program."""

import io
from dataclasses import dataclass

import torch
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule

import exportslim
from exportslim.analysis.aliases import written_state
from exportslim.analysis.costs import Costs
from exportslim.graph import strides
from exportslim.graph.copying import same_structure
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import returned, value_of
from tests.fuzz.metadata import nodes_without_provenance, untrue_values
from tests.fuzz.on_runtime import check_on_runtime, check_stock_lowering
from tests.fuzz.running import (
    HAS_EXECUTORCH,
    TORCH_ERRORS,
    Case,
    Refused,
    left_to_torch,
    observe_calls,
    quietly,
    same_values,
)
from tests.fuzz.vocabulary import Precision


@dataclass
class Trial:
    """A program, exported, and what its calls do."""

    case: Case
    program: torch.export.ExportedProgram
    expected: list


@dataclass
class Outcome:
    passes: set  # those that rewrote the program
    followed_up: bool
    is_format_as_recorded: bool  # and not as a kernel gave it


@quietly()
def prepare(text):
    case = Case(text)
    with left_to_torch():
        program = case.export()
        return Trial(case, program, observe_calls(case, program))


@quietly()
def check(trial, follow_up=True):
    case, program, expected = trial.case, trial.program, trial.expected
    before = _fingerprint(program)
    result = exportslim.optimize(program, case.target)
    slim = result.program
    assert _fingerprint(program) == before, "the caller's program changed, or gained a guard"
    slim.validate()
    seen = _same_behaviour(case, expected, slim)
    is_format_as_recorded = _same_memory(expected, seen, _recorded_outputs(program))
    _same_interface(program, slim)
    _true_metadata(program, slim)
    if not _writes_in_place(program):
        costs = [Costs(Editor(each), result.target.cost).total() for each in (program, slim)]
        assert costs[1] <= costs[0] * (1 + 1e-9), f"the cost rose from {costs[0]} to {costs[1]}"
    if not same_structure(program.graph_module, slim.graph_module):
        again = exportslim.optimize(slim, case.target)
        assert same_structure(slim.graph_module, again.program.graph_module), (
            f"a second optimize changed it, by {sorted({note.pass_name for note in again.report.changes})}"
        )
    slower = FOLLOW_UPS.get(case.follow_up) if follow_up else None
    followed_up = bool(slower and slower(case, expected, program, slim))
    return Outcome({note.pass_name for note in result.report.changes}, followed_up, is_format_as_recorded)


def _graphs(program):
    return [module.graph for module in program.graph_module.modules() if isinstance(module, GraphModule)]


def _writes_in_place(program):
    """Such a program is priced in its functional form, which is how it is lowered."""
    schemas = [getattr(node.target, "_schema", None) for graph in _graphs(program) for node in graph.nodes]
    return any(schema and schema.is_mutable for schema in schemas)


def _fingerprint(program):
    nodes = [node for graph in _graphs(program) for node in graph.nodes]
    fakes = [x for node in nodes if isinstance(x := node.meta.get("val"), torch.Tensor)]
    environments = {x.fake_mode.shape_env for x in fakes if hasattr(x, "fake_mode")} - {None}
    symbols = [symbol for size in program.range_constraints for symbol in size.free_symbols]
    return (
        [(node.format_node(), {key: id(value) for key, value in node.meta.items()}) for node in nodes],
        {name: repr(x.tolist()) for name, x in {**program.state_dict, **program.constants}.items()},
        str(program.graph_signature),
        [(each.replacements.get(s), each.var_to_range.get(s)) for each in environments for s in symbols],
    )


def _recorded_outputs(program):
    results = zip(program.graph_signature.output_specs, returned(program.graph), strict=True)
    return [value_of(x) for spec, x in results if spec.kind is OutputKind.USER_OUTPUT]


def _same_behaviour(case, expected, program):
    seen = observe_calls(case, program)
    for call, before, after in zip(case.calls, expected, seen, strict=True):
        outputs = zip(before.outputs, after.outputs, case.precisions["forward"], strict=True)
        for index, (old, new, precision) in enumerate(outputs):
            same_values(old, new, precision, f"output {index} of call {call}")
        for name, old in (before.inputs | before.state).items():
            new = (after.inputs | after.state).get(name, old)
            same_values(old, new, Precision.UNSIGNED, f"{name} after call {call}")
    return seen


def _same_memory(expected, seen, recorded):
    """Where a kernel contradicts export's record, a compiler has only the record. True if that showed."""
    showed = False
    for before, after in zip(expected, seen, strict=True):
        for index, (old, new, record) in enumerate(zip(before.outputs, after.outputs, recorded, strict=True)):
            assert _sharers(after, index) <= _sharers(before, index), f"output {index} is a new alias"
            if not _formats(old) <= _formats(new):
                is_misrecorded = strides.is_contiguous(record) != old.is_contiguous()
                assert is_misrecorded and strides.is_ordered_like(new, record), (
                    f"output {index} lost its format"
                )
                showed = True
    return showed


def _formats(x):
    """A tensor with no elements has no memory to lay out, whatever its strides happen to read as."""
    formats = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
    return {each for each in formats if x.numel() and x.is_contiguous(memory_format=each)}


def _sharers(seen, index):
    """State counts as one, since folding renames it."""
    others = [
        *seen.inputs.items(),
        *(("state", x) for x in seen.state.values()),
        *enumerate(seen.outputs[:index]),
    ]
    x = seen.outputs[index]
    return {name for name, other in others if x.numel() and x.untyped_storage() is other.untyped_storage()}


def _same_interface(program, slim):
    assert slim.call_spec == program.call_spec
    assert slim.graph_signature.user_inputs == program.graph_signature.user_inputs
    assert set(slim.range_constraints.values()) >= {
        bounds for symbol, bounds in program.range_constraints.items() if str(symbol).startswith("s")
    }
    assert (slim.dialect == "EDGE") == (program.dialect == "EDGE")
    written = written_state(program)
    for name in slim.state_dict.keys() & program.state_dict.keys():
        shared = slim.state_dict[name].untyped_storage() is program.state_dict[name].untyped_storage()
        assert shared == (name not in written), f"{name} should be shared if and only if it is only read"


def _true_metadata(program, slim):
    """Export's own records are not always what a trace gives. Only those very nodes are excused."""
    if untrue := untrue_values(slim):
        excused = untrue_values(program)
        assert untrue.keys() <= excused.keys(), (
            f"untrue metadata: {untrue}, of which export's: {list(excused)}"
        )
    if missing := nodes_without_provenance(slim):
        # What is made from a node without a module stack has none, but has that node's stack trace.
        excused = set(nodes_without_provenance(program).values())
        assert excused >= set(missing.values()), f"no module stack on {list(missing)}"


# ---- slower checks, of which a program gets at most one. Each says whether it applied.


def _repeats(case, expected, program, slim):
    second = exportslim.optimize(program, case.target).program
    assert list(map(str, _graphs(second))) == list(map(str, _graphs(slim))), "two runs gave two programs"
    return True


def _verifies(case, expected, program, slim):
    exportslim.verify(program, slim, [case.inputs(call) for call in case.calls])
    exportslim.verify(program, slim)
    return True


def _quantizes(case, expected, program, slim):
    """The result can be quantized if the program can, and the quantized program can be optimized."""
    try:
        with left_to_torch():
            quantized = case.quantize(program)
    except Refused:
        return False
    exportslim.verify(quantized, exportslim.optimize(quantized, case.target), bisect=False)
    case.quantize(slim)
    return True


def _survives(transform):
    def follow_up(case, expected, program, slim):
        try:
            expected = observe_calls(case, transform(program))
        except TORCH_ERRORS:
            return False
        _same_behaviour(case, expected, transform(slim))
        return True

    return follow_up


def _saved(program):
    file = io.BytesIO()
    torch.export.save(program, file)
    file.seek(0)
    return torch.export.load(file)


def _with_executorch(follow_up):
    return lambda *arguments: HAS_EXECUTORCH and follow_up(*arguments)


def _outside_edge(follow_up):
    return lambda case, *rest: case.dialect != "edge" and follow_up(case, *rest)


FOLLOW_UPS = {
    "repeat": _repeats,
    "save": _outside_edge(_survives(_saved)),
    "decompose": _outside_edge(_survives(lambda program: program.run_decompositions())),
    "verify": _verifies,
    "quantize": _with_executorch(_outside_edge(_quantizes)),
    "stock": _with_executorch(
        _outside_edge(lambda case, _, program, __: check_stock_lowering(case, program))
    ),
    "lower": _with_executorch(lambda case, *_: "passed" in check_on_runtime(case)),
}
