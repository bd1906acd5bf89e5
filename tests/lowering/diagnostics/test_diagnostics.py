"""What ``lower`` says of a file that will not run, or will run slowly."""

import functools
import json
import warnings

import pytest
import torch
from torch import nn

import exportslim
from exportslim import LoweringError, LoweringWarning
from tests.kit import Model, export, randn
from tests.lowering.running import assert_runs_like

pass_base = pytest.importorskip("executorch.exir.pass_base")


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvals(x).real


class Waves(nn.Module):
    def forward(self, x):
        return x.tan().cumsum(0)


def inside(layer):
    return Model(lambda m, x: m.head(x), head=layer)


def test_a_missing_kernel_is_named_alike_by_lower_the_report_and_verify():
    program = export(inside(Spectrum()), randn(3, 3))
    with pytest.warns(
        LoweringWarning, match=r"linalg_eig\w* in module head at .*test_diagnostics.py:\d+"
    ) as said:
        lowered = exportslim.lower(program)
    (row,) = lowered.report.lowering.missing_kernels
    warning = said.pop(LoweringWarning)
    assert str(row) in str(warning.message) and warning.filename == __file__
    assert "Missing kernels" in str(lowered.report)
    assert json.loads(lowered.report.to_json())["lowering"]["missing_kernels"][0]["module"] == "head"
    assert str(row) in " ".join(exportslim.verify(program, lowered).unchecked)


def test_the_kernels_in_the_report_are_all_that_a_selective_build_needs():
    program = export(Waves(), x := randn(3, 3))
    needed = exportslim.lower(program).report.lowering.kernels
    assert needed == ("aten::cumsum.out", "aten::tan.out")
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoweringWarning)
        exportslim.lower(program, kernels=",".join(needed))
    with pytest.warns(LoweringWarning, match="no kernel for aten::tan.out"):
        lowered = exportslim.lower(program, kernels=needed[:1])
    exportslim.verify(program, lowered, (x,))  # the runtime here has it


def test_an_operator_that_a_build_lacks_is_rewritten_into_those_that_it_has():
    model, x = Model(lambda _, x: x.flip(0).roll(1, 0)), torch.arange(5)
    lowered = exportslim.lower(export(model, x), kernels=["aten::index_select.out"])
    assert lowered.report.lowering.kernels == ("aten::index_select.out",)
    assert_runs_like(model, lowered.buffer, [(x,)])


def test_only_a_fallback_that_dominates_is_named():
    def lowered(width):
        model = Model(lambda m, x: m.waves(m.fc(x)), fc=nn.Linear(width, 64), waves=Waves())
        return exportslim.lower(export(model, randn(8192, width)))

    with pytest.warns(LoweringWarning, match="in module waves at .* runs outside the delegate"):
        assert lowered(4).report.lowering.slow_fallbacks
    assert not lowered(1024).report.lowering.slow_fallbacks


def test_a_failure_inside_executorch_names_the_node_and_keeps_its_cause():
    class Refusing(pass_base.ExportPass):
        def call_operator(self, op, *rest):
            if "cumsum" in op.__name__:
                raise KeyError("no such luck")
            return super().call_operator(op, *rest)

    words = r"cumsum in module head at .*test_diagnostics.py:\d+.*no such luck"
    with pytest.raises(LoweringError, match=words) as failure:
        exportslim.lower(export(inside(Waves()), randn(3)), transform_passes=[Refusing()])
    assert failure.value.__cause__ is not None


def test_a_crash_in_a_rule_is_ours_and_fails_the_sweep(monkeypatch):
    from exportslim.lowering.legalize.rules.registry import RULES, RuleKind, legalizes
    from tests.lowering import sweep

    monkeypatch.setitem(RULES, "tan", [])
    legalizes("tan", kind=RuleKind.ALWAYS)(functools.partial(torch.transpose, dim0=3, dim1=4))
    words = (
        r"(?s)tan in module head at .*test_diagnostics.py:\d+.*\(node tan\).*IndexError.*bug in exportslim"
    )
    with pytest.raises(exportslim.PassError, match=words):
        exportslim.lower(export(inside(Waves()), randn(3)), "portable")
    assert sweep.judge(torch.tan, [((randn(3),), {})], "portable")[0] == sweep.FAILS
