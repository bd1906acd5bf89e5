"""Padded positions are skipped where no result depends on them, and every mask gives eager's result."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like, lower_and_check

pytestmark = needs_executorch

aten = torch.ops.aten

LENGTH, WIDTH, HEADS = 24, 16, 2


@pytest.fixture(autouse=True)
def _small_models_count(monkeypatch):
    monkeypatch.setattr("exportslim.lowering.padding._FEWEST_OPERATIONS", 0)


def fused(q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v, real[:, None, None])


def on_both_axes(q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v, real[:, None, None] & real[:, None, :, None])


def causal(q, k, v, real):
    return F.scaled_dot_product_attention(q, k, v, real[:, None, None] & real.new_ones(LENGTH, LENGTH).tril())


def added(q, k, v, real):
    penalty = (1 - real[:, None, None].float()) * torch.finfo(torch.float32).min
    return (q @ k.mT / 3 + penalty).softmax(-1) @ v


def filled(q, k, v, real):
    return (q @ k.mT).masked_fill(~(real[:, None, None] & real[:, None, :, None]), -1e9).softmax(-1) @ v


def mild(q, k, v, real):
    return (q @ k.mT + (real[:, None, None].float() - 1) * 5).softmax(-1) @ v


READERS = {
    "mean": lambda h, real: (h * real[..., None]).sum(1) / real.sum(1, keepdim=True).clamp(min=1),
    "product": lambda h, real: real[:, None].float() @ h,
    "choice": lambda h, real: torch.where(real[..., None], h, 0.0),
    "maximum": lambda h, real: h.masked_fill(~real[..., None], -9.0).amax(1),
    "first": lambda h, real: h[:, 0],
    "last": lambda h, real: h[:, -1],
    "last real": lambda h, real: h[torch.arange(len(h)), real.sum(1) - 1],
    "padding": lambda h, real: torch.where(real[..., None], 0.0, h),
}
BLOCKERS = {
    "returns": lambda h, real: h,
    "mean": lambda h, real: h.mean(1),
    "cumsum": lambda h, real: h.cumsum(1) * real[..., None],
    "index_select": lambda h, real: h.flip(1) * real[..., None],  # A flip is legalized so.
}


def encoder(read, attend=fused, width=WIDTH):
    def body(m, x, mask):
        real = mask != 0
        x = x + m.places[: x.shape[1]]
        for qkv, out in zip(m.qkv, m.out, strict=True):
            q, k, v = (
                qkv(F.layer_norm(x, (width,))).unflatten(-1, (3 * HEADS, -1)).transpose(1, 2).chunk(3, 1)
            )
            x = x + out(attend(q, k, v, real).transpose(1, 2).flatten(2)).tanh()
        return read(x, real)

    qkv, out = (nn.ModuleList(nn.Linear(width, n * width) for _ in range(2)) for n in (3, 1))
    return Model(body, qkv=qkv, out=out, places=randn(LENGTH, width))


def calls(length=LENGTH, width=WIDTH):
    """Full, unequal, one token, holes, padding on the left, one empty row, and all empty."""
    at = torch.arange(length)
    rows = [(at >= 0, at >= 0), (at < 5, at < 9), (at < 1, at == 7), (at % 5 == 3, at % 10 == 4)]
    rows += [(at >= length - 4, at >= length - 6), (at < 5, at < 0), (at < 0, at < 0)]
    return [(randn(2, length, width), torch.stack(pair).long()) for pair in rows]


def notes(notes):
    return [note.text for note in notes if note.pass_name == "padding"]


@pytest.mark.parametrize("read", READERS)
def test_each_way_to_read_some_positions_is_right_for_every_mask(read):
    assert notes(lower_and_check(encoder(READERS[read]), calls()).report.changes)


@pytest.mark.parametrize("attend", [on_both_axes, causal, added, filled])
def test_each_form_of_mask_is_right(attend):
    assert notes(lower_and_check(encoder(READERS["first"], attend), calls()).report.changes)


@pytest.mark.parametrize("attend", [fused, on_both_axes, filled])
def test_a_padded_position_is_not_computed(attend):
    """A NaN there spoils eager's result, since zero times NaN is NaN."""
    model, x, mask = encoder(READERS["mean"], attend), randn(1, LENGTH, WIDTH), torch.zeros(1, LENGTH).long()
    mask[0, [0, 1, 5, 20]] = 1
    method = LoadedMethod(exportslim.lower(export(model, x, mask)).buffer)
    (got,) = method(x.masked_fill(mask[..., None] == 0, torch.nan), mask)
    torch.testing.assert_close(got, model(x, mask), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("reader", BLOCKERS)
def test_what_reads_a_padded_position_is_named_and_nothing_is_skipped(reader):
    report = lower_and_check(encoder(BLOCKERS[reader]), calls()[:3]).report
    assert not notes(report.changes) and reader in notes(report.reasons)[0]


def test_a_mild_penalty_hides_nothing():
    assert not notes(lower_and_check(encoder(READERS["mean"], mild), calls()[:3]).report.changes)


def test_the_length_and_the_batch_may_be_dynamic():
    axes = {0: Dim("batch", max=4), 1: Dim("length", max=LENGTH)}
    inputs = [*calls(20), *calls(9), *((x[:1], mask[:1]) for x, mask in calls(LENGTH))]
    assert notes(lower_and_check(encoder(READERS["mean"]), inputs, dynamic=[axes, axes]).report.changes)


def test_attention_over_the_real_positions_is_still_tiled(monkeypatch):
    monkeypatch.setattr("exportslim.lowering.attention.tiling._LARGEST_WHOLE", 0)
    monkeypatch.setattr("exportslim.lowering.attention.tiling._TILE_BYTES", 2048)
    changes = lower_and_check(encoder(READERS["mean"], causal), calls()).report.changes
    assert notes(changes) and "ran attention in tiles" in [change.text for change in changes]


def test_a_hidden_size_that_equals_the_length_is_not_taken_for_it():
    model = encoder(lambda h, real: h[:, 0, :3], width=LENGTH)
    assert notes(lower_and_check(model, calls(width=LENGTH)).report.changes)


@pytest.mark.parametrize("scheme", ["dynamic_int8", "static_int8"])
def test_quantized_layers_stay_in_the_delegate(scheme):
    inputs = calls(width=64)
    program = export(encoder(READERS["mean"], width=64), *inputs[0])
    quantized = exportslim.quantize(program, inputs=inputs, scheme=scheme, max_error=1).program
    lowered = exportslim.lower(quantized)
    assert notes(lowered.report.changes)
    assert not any("quant" in name or "mm" in name for name in lowered.report.lowering.kernels)
    whole = LoadedMethod(exportslim.lower(quantized, disable=["skip_padding"]).buffer)
    assert_runs_like(lambda *inputs: whole(*inputs), lowered.buffer, inputs, tolerance=0.05)


def test_verify_tries_other_masks_and_finds_a_selection_that_stops_at_the_first_hole(monkeypatch):
    from exportslim.lowering.padding.selection import _Selector

    program = export(encoder(READERS["first"]), *calls()[0])
    assert "a mask with holes" in exportslim.verify(program, exportslim.lower(program)).calls

    def up_to_the_first_hole(self, attention, seen_by=_Selector._seen_by):
        hidden = self._builder.cast(
            self._call(aten.logical_not.default, seen_by(self, attention)), torch.int64
        )
        return self._call(aten.eq.Scalar, self._call(aten.cumsum.default, hidden, 0), 0)

    monkeypatch.setattr(_Selector, "_seen_by", up_to_the_first_hole)
    with pytest.raises(exportslim.VerificationError, match="pads on the left"):
        exportslim.verify(program, exportslim.lower(program), bisect=False)
