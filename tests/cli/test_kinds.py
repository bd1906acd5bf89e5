"""Each kind of program, through the API as it was exported and through the command as it was saved."""

import copy

import pytest
import torch
from torch import nn

import exportslim
from exportslim.runtime import LoadedMethod
from exportslim.verification.trees import named_leaves
from tests.cli import kinds
from tests.kit import needs_executorch
from tests.verification.programs import export, randn

RUN_HERE = [
    kinds.arguments,
    kinds.without_example,
    kinds.dynamic_without_example,
    kinds.float16,
    kinds.bfloat16,
    kinds.tied,
    kinds.non_persistent,
    kinds.requires_grad,
]
ALL = [
    *RUN_HERE,
    kinds.training_norm,
    kinds.training_dropout,
    kinds.custom_operator,
    kinds.custom_operator_with_out_variant,
]


def leaves(tree):
    return list(named_leaves("", tree).values())


def two_calls(run, brought):
    torch.manual_seed(1)
    return [leaves(run(*brought.args, **brought.kwargs)) for _ in range(2)]


def assert_acts_like_the_model(run, brought):
    """Judged by the eager module, with no help from ``verify``."""
    want = two_calls(copy.deepcopy(brought.module), brought)
    tolerance = 16 * torch.finfo(want[0][0].dtype).eps
    torch.testing.assert_close(two_calls(run, brought), want, rtol=tolerance, atol=tolerance)


@pytest.fixture
def through_command(command, tmp_path):
    def run(brought, suffix):
        torch.export.save(brought.export(), tmp_path / "in.pt2")
        return command("optimize", tmp_path / "in.pt2", "-o", tmp_path / f"out{suffix}")

    return run


@pytest.mark.parametrize("target", ["generic", "xnnpack"])
@pytest.mark.parametrize("kind", ALL)
def test_optimize_rewrites_it_and_verify_agrees(kind, target):
    brought = kind()
    program = brought.export()
    result = exportslim.optimize(program, target)
    assert result.report.changes
    assert not exportslim.verify(program, result).unchecked
    assert_acts_like_the_model(result.program.module(), brought)


@pytest.mark.parametrize("kind", ALL)
def test_the_command_writes_a_pt2(kind, through_command, tmp_path):
    brought = kind()
    outcome = through_command(brought, ".pt2")
    assert outcome.code == 0, outcome.err
    assert ("on the example inputs" if brought.has_example else "on made-up inputs") in outcome.out
    assert_acts_like_the_model(torch.export.load(tmp_path / "out.pt2").module(), brought)


@needs_executorch
@pytest.mark.parametrize("kind", RUN_HERE)
def test_the_command_writes_a_pte(kind, through_command, tmp_path):
    brought = kind()
    outcome = through_command(brought, ".pte")
    assert outcome.code == 0, outcome.err
    method = LoadedMethod((tmp_path / "out.pte").read_bytes())
    assert_acts_like_the_model(lambda *args, **kwargs: method(*leaves((args, kwargs))), brought)


@needs_executorch
@pytest.mark.parametrize(
    ("kind", "code", "words"),
    [
        (kinds.training_dropout, 0, "The runtime draws its own random numbers"),
        (kinds.training_norm, 0, "Same results"),
        (kinds.custom_operator, 2, "It has no out variant, and ExecuTorch needs one"),
        (kinds.custom_operator_with_out_variant, 0, "no kernel for exportslim_test::twice.out. Link"),
    ],
)
def test_the_command_says_what_the_runtime_cannot_do(kind, code, words, through_command, tmp_path):
    outcome = through_command(kind(), ".pte")
    assert words in outcome.out + outcome.err
    assert (outcome.code, (tmp_path / "out.pte").exists()) == (code, code == 0)


@needs_executorch
def test_a_missing_custom_kernel_is_no_fault_of_the_result():
    program = kinds.custom_operator_with_out_variant().export()
    assert (
        "no kernel for exportslim_test::twice"
        in exportslim.verify(program, exportslim.lower(program)).unchecked[0]
    )


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".pte", marks=needs_executorch)])
def test_a_file_from_the_oldest_torch(suffix, command, tmp_path):
    outcome = command("optimize", kinds.OLDEST, "-o", tmp_path / f"out{suffix}")
    assert outcome.code == 0, outcome.err
    assert "Same results" in outcome.out
    assert "x of shape [6, 4]" in outcome.out


@needs_executorch
def test_a_method_sees_what_another_wrote_to_their_buffer():
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    parts = {"total": torch.zeros(4), "linear": nn.Linear(4, 4)}
    methods = {
        "add": export(lambda m, x: m.total.add_(x.sum(0)) * 1, **parts),
        "read": export(lambda m, x: m.linear(x) + m.total.exp(), **parts),
    }
    config = ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True))
    lowered = exportslim.lower(methods, backend_config=config)
    assert "read: the example inputs" in exportslim.verify(methods, lowered).calls

    add, x = LoadedMethod(lowered.buffer, "add"), randn(3, 4)
    read = add.program.load_method("read")
    add(x)
    torch.testing.assert_close(read.execute([x])[0], parts["linear"](x) + x.sum(0).exp())
