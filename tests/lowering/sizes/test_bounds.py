import pytest
import torch
from torch.export import Dim
from torch.fx.passes.infra.pass_base import PassResult

import exportslim
from exportslim.errors import LoweringWarning
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, stock_partitioner

pytestmark = needs_executorch


def test_an_unbounded_factor_leaves_the_bound_of_the_other():
    model = Model(lambda m, x: x.flatten(0, 1).cumsum(0).view_as(x))
    dynamic = [{0: Dim("batch"), 1: Dim("length", max=64)}]
    with pytest.warns(LoweringWarning, match=r"no upper bound for axis 0 of \w+ \(example: 2\)\."):
        lowered = exportslim.lower(export(model, randn(2, 4, 3), dynamic=dynamic), "portable")
    assert_runs_like(model, lowered.buffer, [(randn(2, 64, 3),), (randn(5, 7, 3),)])


def test_a_view_may_have_a_looser_bound_than_the_tensor_it_reads():
    model = Model(lambda m, x: x.flatten(0, 2).cumsum(0).view(x.shape).cumsum(1))
    side = 2 * Dim("half", min=2, max=12)
    program = export(model, randn(2, 6, 6, 5), dynamic=[{1: side, 2: side}])
    assert_runs_like(model, exportslim.lower(program).buffer, [(randn(2, n, n, 5),) for n in (4, 24)])


def test_a_symbol_that_occurs_twice_gets_a_tight_bound():
    def planned(length):
        model = Model(lambda m, x: x.new_ones(length(x.shape[0]), 256).cumsum(0))
        program = export(model, randn(8), dynamic=[{0: Dim.DYNAMIC(min=4, max=64)}])
        return exportslim.lower(program, "portable").report.lowering.planned_bytes

    assert planned(lambda n: n * n // (n - 1)) == planned(lambda n: n + 1)


def test_a_size_from_data_needs_a_bound():
    class Counting(torch.nn.Module):
        def forward(self, count):
            return torch.ones(count.item()).cumsum(0)

    with pytest.raises(exportslim.InputError, match=r"test_bounds\.py.*axis 0.*torch\._check"):
        exportslim.lower(torch.export.export(Counting(), (torch.tensor(3),)), "portable")


@pytest.mark.parametrize("kernel", [1, 3])
def test_a_convolution_keeps_the_whole_range_of_its_batch(kernel):
    # Eager turns to another library from a batch of 16 on.
    model = Model(lambda m, x: m.conv(x), conv=torch.nn.Conv1d(4, 4, kernel))
    program = export(model, randn(3, 4, 5), dynamic=[{0: Dim("batch", max=40)}])
    quantized = exportslim.quantize(program, inputs=[(randn(3, 4, 5),)] * 2, scheme="static_int8").program
    assert [x.upper for x in quantized.range_constraints.values()] == [40]
    for options in ({"partitioner": stock_partitioner()}, {"target": "portable"}, {}):
        lowered = exportslim.lower(program, **options)
        assert_runs_like(model, lowered.buffer, [(randn(n, 4, 5),) for n in (40, 2)])
        exportslim.verify(program, lowered)


def test_a_pass_that_narrows_a_size_is_named_and_the_program_keeps_its_range():
    def branch_on_size(module):
        (x,) = module.graph.find_nodes(op="placeholder")
        assert x.meta["val"].shape[0] < 16
        return PassResult(module, False)

    model = Model(lambda m, x: x.cumsum(0))
    program = export(model, randn(3), dynamic=[{0: Dim("length", max=40)}])
    with pytest.raises(exportslim.LoweringError, match=r"axis 0 of \w+ .* at most 15, but it may be 40"):
        exportslim.lower(program, "portable", transform_passes=[branch_on_size])
    assert_runs_like(model, exportslim.lower(program, "portable").buffer, [(x := randn(40),)])
    torch.testing.assert_close(program.module()(x), model(x))
