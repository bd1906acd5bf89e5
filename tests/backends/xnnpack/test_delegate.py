"""The delegate that ``lower`` writes: its regions, its layouts, and what ExecuTorch's tools read of it."""

import importlib.metadata
import importlib.resources
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from exportslim.backends.xnnpack.subgraph import Operation, Subgraph, Value
from tests.kit import Model, export, randn
from tests.lowering.running import assert_runs_like, lower_and_check, undelegated

pytest.importorskip("executorch")


def kinds_of_nodes(lowered):
    """The kind of each XNNPACK node, read from the delegates' bytes."""
    from executorch.backends.xnnpack.serialization.xnnpack_graph_serialize import XNNHeader
    from flatbuffers.table import Table

    kinds = []
    for delegate in lowered.edge_programs["forward"].graph_module.children():
        blob = delegate.processed_bytes
        start = XNNHeader.from_bytes(blob[: XNNHeader.EXPECTED_LENGTH]).flatbuffer_offset
        graph = Table(blob, start + int.from_bytes(blob[start : start + 4], "little"))
        for index in range(graph.VectorLen(graph.Offset(6))):
            node = Table(blob, graph.Indirect(graph.Vector(graph.Offset(6)) + 4 * index))
            kinds.append(_node_kinds()[blob[node.Pos + node.Offset(4)] - 1])
    return kinds


def _node_kinds():
    schema = importlib.resources.files("executorch.backends.xnnpack.serialization") / "schema.fbs"
    union = re.search(r"union XNodeUnion {(.*?)}", schema.read_text(), re.DOTALL)[1]
    return re.findall(r"^\s*XNN(\w+)", union, re.MULTILINE)


def network():
    def body(m, x):
        y = m.norm(m.stem(x)).relu()
        y = y + m.mix(F.layer_norm(y.permute(0, 2, 3, 1), [8])).permute(0, 3, 1, 2)
        return m.last(torch.cat([y, y.tanh()], 1))

    layers = {"stem": nn.Conv2d(3, 8, 3), "mix": nn.Linear(8, 8), "last": nn.Conv2d(16, 4, 3, 2)}
    return Model(body, norm=nn.BatchNorm2d(8), **layers)


def test_a_convolutional_network_is_transposed_once_in_and_once_out():
    lowered = lower_and_check(network(), [(randn(2, 3, 9, 9),)])
    kinds = kinds_of_nodes(lowered)
    assert kinds.count("StaticTranspose") == 2 and kinds.count("Conv2d") == 2
    assert "Clamp" not in kinds and not undelegated(lowered)


def test_each_crop_is_one_pass_and_strided_ones_share_their_reshape():
    def body(_, x):
        y = x.sin()
        return y[:, 1:7, 2:].exp(), y[:, 2:7:2].tanh(), y[:, 1::2].cos(), y

    kinds = kinds_of_nodes(lower_and_check(Model(body), [(randn(64, 8, 96),)], disable=["slices"]))
    assert kinds.count("StaticSlice") == 3 and kinds.count("StaticReshape") == 3


@pytest.mark.parametrize(
    ("layer", "shape", "pieces"),
    [
        (lambda: nn.Conv1d(4, 4, 31, padding=15, groups=4), (2, 4, 40), 2),
        (lambda: nn.Conv1d(4, 8, 49, 2, 3, dilation=2, groups=4), (1, 4, 150), 2),
        (lambda: nn.Conv2d(4, 4, 7, padding=3, groups=4), (1, 4, 9, 9), 3),
    ],
)
def test_a_large_depthwise_kernel_runs_in_pieces(layer, shape, pieces):
    kinds = kinds_of_nodes(lower_and_check(layer(), [(randn(*shape),)]))
    assert kinds.count("DepthwiseConv2d") == pieces


@pytest.mark.parametrize(
    ("options", "stage"),
    [({}, "Core ATen"), ({"transform_passes": [lambda module: None]}, "edge")],
    ids=["ATen", "edge"],
)
def test_the_report_counts_the_work_inside_the_delegate(options, stage):
    rounds = lower_and_check(nn.Conv2d(3, 8, 3), [(randn(1, 3, 6, 6),)], **options).report.rounds
    assert [one.dialect for one in rounds] == ["ATen", stage]
    for one in rounds:
        assert sum(tally.arithmetic for tally in one.after.values()) == 2 * (3 * 3 * 3) * (8 * 4 * 4)


@pytest.mark.parametrize(("width", "is_merged"), [(12, True), (13, False)])
def test_a_patch_embedding_reads_each_row_of_a_patch_as_one_pixel(width, is_merged):
    lowered = lower_and_check(nn.Conv2d(3, 8, 4, 4), [(randn(2, 3, 8, width),)])
    assert ("StaticReshape" in kinds_of_nodes(lowered)) == is_merged


def test_an_overlapping_window_of_whole_strides_reads_each_stride_as_one_pixel():
    lowered = lower_and_check(nn.Conv2d(3, 8, 6, 2, 2), [(randn(2, 3, 8, 12),)])
    assert "StaticReshape" in kinds_of_nodes(lowered)


def test_a_number_to_the_power_of_a_tensor_stays_outside():
    assert undelegated(lower_and_check(Model(lambda _, x: 10**x), [(randn(4, 8),)])) == {"pow"}


def test_a_channels_last_model_is_never_transposed():
    x = randn(2, 3, 9, 9).contiguous(memory_format=torch.channels_last)
    lowered = lower_and_check(network().to(memory_format=torch.channels_last), [(x,)])
    assert "StaticTranspose" not in kinds_of_nodes(lowered)


def test_batch_height_and_width_may_be_dynamic():
    dims = {0: Dim("batch", max=4), 2: Dim("height", min=7, max=20), 3: Dim("width", min=7, max=20)}
    calls = [(randn(*shape),) for shape in [(2, 3, 9, 11), (4, 3, 20, 7), (1, 3, 8, 20)]]
    assert not undelegated(lower_and_check(network(), calls, dynamic=[dims]))


def test_parallel_branches_around_refused_calls_share_their_regions():
    layers = nn.ModuleList(nn.Linear(16, 16) for _ in range(4))
    model = Model(lambda m, x: sum(each(each(x).cumsum(1)) for each in m.layers), layers=layers)
    lowered = lower_and_check(model, [(randn(3, 16),)])
    assert (lowered.report.lowering.partitions, undelegated(lowered)) == (2, {"cumsum"})


def test_a_region_that_saves_less_than_its_call_costs_is_not_delegated():
    model = Model(lambda m, x: (x.cumsum(0) * 2).cumsum(0))
    small, large = (lower_and_check(model, [(randn(2, size),)]).report.lowering for size in (2, 4096))
    assert (small.partitions, large.partitions) == (0, 1)
    assert "entering the delegate would cost more than it saves" in [
        call.reason for call in small.undelegated
    ]


def test_passes_of_the_user_see_the_whole_edge_program():
    from executorch.exir.dialects._ops import ops
    from executorch.exir.pass_base import ExportPass

    class TanhToSigmoid(ExportPass):
        def call_operator(self, operator, *rest):
            is_tanh = operator == ops.edge.aten.tanh.default
            return super().call_operator(ops.edge.aten.sigmoid.default if is_tanh else operator, *rest)

    conv, x = nn.Conv2d(3, 4, 3), randn(1, 3, 6, 6)
    lowered = exportslim.lower(export(nn.Sequential(conv, nn.Tanh()), x), transform_passes=[TanhToSigmoid()])
    assert_runs_like(nn.Sequential(conv, nn.Sigmoid()), lowered.buffer, [(x,)])
    assert not undelegated(lowered)


@pytest.mark.skipif(importlib.metadata.version("executorch") < "1.5", reason="its wheel writes no profile")
def test_the_inspector_leads_from_a_profile_to_the_source(tmp_path):
    from executorch.devtools import Inspector

    from exportslim.runtime import LoadedMethod

    class Accumulating(nn.Linear):
        def forward(self, x):
            return super().forward(x).cumsum(1)

    program = export(Accumulating(8, 8), x := randn(2, 8))
    lowered = exportslim.lower(program, generate_etrecord=True)
    record, dump = str(tmp_path / "record.bin"), str(tmp_path / "run.etdp")
    lowered.get_etrecord().save(record)
    (method := LoadedMethod(lowered.buffer, enable_etdump=True, debug_buffer_size=2**20))(x)
    method.program.write_etdump_result_to_file(dump, str(tmp_path / "debug.bin"))
    events = [event for block in Inspector(dump, etrecord=record).event_blocks for event in block.events]
    assert {each.name for each in events if __file__ in str(each.stack_traces)} >= {
        "DELEGATE_CALL",
        "OPERATOR_CALL",
    }
    with pytest.raises(exportslim.InputError, match="generate_etrecord=True"):
        exportslim.lower(program).get_etrecord()


def test_the_peak_counts_internal_tensors_while_they_live():
    x, a, b, c, y = (Value([size], torch.float32) for size in (1000, 10, 20, 5, 1000))
    steps = [Operation("Abs", [source], result) for source, result in [(x, a), (a, b), (b, c), (c, y)]]
    assert Subgraph([x], steps, [y]).peak_bytes == 4 * (10 + 20)


def test_the_store_of_named_data_keeps_equal_bytes_once():
    from exportslim.backends.xnnpack.private import named_data_store

    store = named_data_store()
    for key in ("a", "b"):
        store.add_named_data(key, b"same", 16, None)
    output = store.get_named_data_store_output()
    assert (len(output.buffers), sorted(output.pte_data)) == (1, ["a", "b"])
