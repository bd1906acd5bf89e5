import pytest
import torch

import exportslim
from exportslim.graph.nodes import name_of_target
from exportslim.ops.elementwise import is_tagged_pointwise
from exportslim.ops.rule import RULES
from tests.kit import needs_executorch
from tests.ops.examples import EXAMPLES, X, ints

CADENCE = sorted(name for name in RULES if str(name).startswith("cadence::"))
CADENCE_DTYPES = {"8u": torch.uint8, "16s": torch.int16, "16u": torch.uint16, "32s": torch.int32}
# No rule could say anything of use about these.
WITHOUT_A_RULE = {
    "no tensor operand": "arange empty empty_strided scalar_tensor",
    "no tensor result": "_local_scalar_dense sym_numel sym_size",
    "random": "rand randn randperm native_dropout",
    "reads strides": "as_strided resize_ _fft_c2r _fft_r2c sym_is_contiguous sym_storage_offset sym_stride",
    "mixes all axes": "nonzero masked_scatter _pdist_forward _embedding_bag",
}


@pytest.mark.parametrize(("operator", "args", "kwargs"), EXAMPLES, ids=[str(e[0]) for e in EXAMPLES])
def test_a_built_in_rule_is_true(operator, args, kwargs):
    exportslim.check_rule(operator, *args, **kwargs)


def test_every_built_in_rule_has_an_example():
    built_in = {name for name in RULES if isinstance(name, str)}
    of_backends = {name for name in built_in if "::" in name and "quantized_decomposed::" not in name}
    assert built_in - of_backends <= {name_of_target(operator) for operator, _, _ in EXAMPLES}


@needs_executorch
@pytest.mark.parametrize("name", CADENCE)
def test_a_rule_for_cadence_is_true(name):
    pytest.importorskip("executorch.backends.cadence.aot.ops_registrations")
    pytest.importorskip("executorch.backends.cadence.aot.ref_implementations")
    packet = getattr(torch.ops.cadence, name.removeprefix("cadence::"))
    dtype = CADENCE_DTYPES.get(name.partition("_asym")[2], torch.int8)
    codes, limits = ints(100, 2, 3, 4).to(dtype), torch.iinfo(dtype)
    if name == "cadence::requantize":
        exportslim.check_rule(packet.per_tensor, codes, 0.1, 3, 0.2, 1, torch.int8)
    else:
        operand = codes if "dequantize" in name else X
        exportslim.check_rule(packet.default, operand, 0.1, 3, limits.min, limits.max, dtype)


def test_every_core_operator_has_a_rule_or_a_reason_for_none():
    names = (
        name.removeprefix("aten::") for name in torch._C._dispatch_get_all_op_names() if "aten::" in name
    )
    operators = [
        getattr(getattr(torch.ops.aten, packet), overload or "default")
        for packet, _, overload in (name.partition(".") for name in names if "backward" not in name)
    ]
    core = {
        name_of_target(op) for op in operators if torch.Tag.core in op.tags and not is_tagged_pointwise(op)
    }
    assert core - set(RULES) <= set(" ".join(WITHOUT_A_RULE.values()).split())
