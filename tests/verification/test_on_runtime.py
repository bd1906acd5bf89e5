import dataclasses
import importlib.metadata

import pytest
import torch
from torch import nn
from torch.export import Dim

import exportslim
from exportslim import InputError, VerificationError
from exportslim.runtime import get_runtime
from exportslim.spooling import Spool
from exportslim.verification import private
from tests.verification.programs import export, randn

pytest.importorskip("executorch")


def test_a_stateful_program_agrees_at_other_sizes():
    def body(m, x):
        m.total.add_(x.sum(0))
        return {"y": m.linear(x) + m.total}

    program = export(body, dims={0: Dim("n", max=8)}, total=torch.zeros(4), linear=nn.Linear(4, 4))
    checked = exportslim.verify(program, exportslim.lower(program))
    assert "x of shape [6, 4]" in checked.calls
    assert checked.unchecked == ("The runtime shows only through later outputs: state total",)


def test_a_dimension_without_a_bound_does_not_grow_past_what_was_planned():
    program = export(lambda m, x: x.sin(), dims={0: Dim("n")})
    assert exportslim.verify(program, exportslim.lower(program)).calls[1:-1] == (
        "x of shape [1, 4]",
        "x of shape [2, 4]",
    )


def test_a_write_to_an_input_is_compared():
    adds = lambda amount: export(lambda m, x: (x.sin(), x.add_(amount))[0])
    lowered = exportslim.lower(adds(1), "portable")
    assert not exportslim.verify(adds(1), lowered).unchecked
    with pytest.raises(VerificationError, match=r"input x differs.*is gone when"):
        exportslim.verify(adds(2), lowered)


def test_random_outputs_are_set_aside_and_the_rest_compared():
    draws = lambda shift: export(lambda m, x: (x + torch.rand(3, 4), x + shift))
    lowered = exportslim.lower(draws(1), "portable")
    assert exportslim.verify(draws(1), lowered).unchecked[0].endswith("random numbers for: output[0]")
    with pytest.raises(VerificationError, match=r"output\[1\] differs"):
        exportslim.verify(draws(2), lowered, bisect=False)


def test_each_method_is_checked_and_named():
    methods = {"up": export(lambda m, x: x + 1), "down": export(lambda m, x: x - 1)}
    lowered = exportslim.lower(methods, "portable")
    assert exportslim.verify(methods, lowered, {"up": [randn(3, 4)]}).calls[1:3] == (
        "up: the given inputs",
        "down: the example inputs",
    )
    with pytest.raises(VerificationError, match=r"^down: In call 1"):
        exportslim.verify(dict.fromkeys(methods, methods["up"]), lowered, bisect=False)
    with pytest.raises(InputError, match="no method 'forward'"):
        exportslim.verify(methods["up"], lowered)

    with pytest.raises(VerificationError, match="only the new program fails"):
        exportslim.verify(
            methods, dataclasses.replace(lowered, pte=Spool.of(b"not a program" * 9)), bisect=False
        )


def test_weights_in_several_files_are_given_to_the_runtime():
    from executorch.exir import ExecutorchBackendConfig

    program = export(lambda m, x: m.linear(x), linear=nn.Linear(4, 4))
    config = ExecutorchBackendConfig(external_constants=lambda node: node.name)
    lowered = exportslim.lower(program, "portable", backend_config=config)
    assert len(lowered.data_files) == 2
    if importlib.metadata.version("executorch").startswith("1.4"):
        assert "takes no data file" in exportslim.verify(program, lowered).unchecked[0]
    else:
        assert exportslim.verify(program, lowered).largest_error < 1e-5


def test_a_model_from_torchaos_quantize_is_verified():
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_

    def program(scale):
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
        layers[2].weight.data *= scale
        quantize_(layers, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
        return torch.export.export(layers, (randn(16, 64),))

    lowered = exportslim.lower(program(1))
    assert exportslim.verify(program(1), lowered).largest_error < 0.1
    with pytest.raises(VerificationError, match=r"first operator that differs is [^ ]* in module 2"):
        exportslim.verify(program(1.2), lowered, bisect=False)


def test_a_backend_that_this_machine_lacks_is_checked_in_pytorch():
    from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner

    if get_runtime().backend_registry.is_available("VulkanBackend"):
        pytest.skip("this runtime has Vulkan")
    linear = nn.Linear(4, 4)
    program = export(lambda m, x: m.linear(x).relu(), linear=linear)
    lowered = exportslim.lower(program, "generic", partitioner=VulkanPartitioner())
    checked = exportslim.verify(program, lowered)
    assert "run in PyTorch" in str(checked) and "has no VulkanBackend" in checked.unchecked[0]
    with pytest.raises(VerificationError, match="first operator that differs is tanh"):
        exportslim.verify(export(lambda m, x: m.linear(x).tanh(), linear=linear), lowered, bisect=False)


def test_loops_and_state_of_a_file_for_another_machine_run_in_pytorch():
    def counts(limit):
        def body(m, x):
            m.total.add_(x.abs() + 1)
            return torch.while_loop(lambda y: y.sum() < limit, lambda y: (y * 2,), (m.total + 1,))

        return export(body, total=torch.zeros(3, 4))

    lowered = exportslim.lower(program := counts(500))
    elsewhere = dataclasses.replace(lowered, target=dataclasses.replace(lowered.target, runs_on_host=False))
    assert "does not run on this machine" in exportslim.verify(program, elsewhere).unchecked[0]
    assert not program.state_dict["total"].any()
    with pytest.raises(VerificationError, match="differs"):
        exportslim.verify(counts(5000), elsewhere, bisect=False)


def test_a_file_for_another_processor_is_not_blamed_for_a_nan_that_only_this_one_drops():
    program = export(lambda m, x: x + 1)
    lowered = exportslim.lower(program, "portable")
    drops_nan = exportslim.lower(export(lambda m, x: torch.where(x.abs() < 50, x + 1, 0)), "portable").buffer
    here = dataclasses.replace(lowered, pte=Spool.of(drops_nan))
    target = dataclasses.replace(lowered.target, unchecked_on_host=lambda: "Its kernels are another's.")
    elsewhere, nan = dataclasses.replace(here, target=target), torch.full((3, 4), torch.nan)
    assert exportslim.verify(program, elsewhere).unchecked == ("Its kernels are another's.",)
    assert "was nan and is 0" in exportslim.verify(program, elsewhere, nan).unchecked[0]
    for file, x in ((here, nan), (elsewhere, torch.full((3, 4), 99.0))):
        with pytest.raises(VerificationError, match="output differs"):
            exportslim.verify(program, file, x, bisect=False)


def test_the_file_is_loaded_by_the_default_module_with_the_weights_cache_on(monkeypatch):
    backends, load, seen = get_runtime().backend_registry, private.load_module, []
    if not hasattr(backends, "get_option"):
        pytest.skip("these bindings cannot switch the cache")
    cache = lambda: backends.get_option("XnnpackBackend", {"weight_cache_enabled": False})
    monkeypatch.setattr(private, "load_module", lambda *args: seen.append(cache()) or load(*args))
    before, program = cache(), export(lambda m, x: m.linear(x), linear=nn.Linear(4, 4))
    exportslim.verify(program, exportslim.lower(program))
    assert seen == [{"weight_cache_enabled": True}] and cache() == before


def test_state_that_is_right_only_on_fresh_memory_is_a_fault():
    from exportslim.lowering.stock import lower_stock

    program = export(lambda m, x: m.total.add_(x) * 2, total=torch.zeros(3, 4))
    lowered = exportslim.lower(program)
    exportslim.verify(program, lowered)
    with pytest.raises(VerificationError, match="memory that was in use"):
        exportslim.verify(
            program, dataclasses.replace(lowered, pte=Spool.of(lower_stock(program))), bisect=False
        )


def test_a_faulty_stage_of_lowering_is_named(monkeypatch):
    from exportslim.verification import diagnosis

    program = export(lambda m, x: x + 1)
    right, wrong = exportslim.lower(program), exportslim.lower(export(lambda m, x: x + 2))
    monkeypatch.setattr(
        diagnosis, "lower", lambda *_, disable: right if "update_in_place" in disable else wrong
    )
    with pytest.raises(VerificationError, match=r"the stage update_in_place: .*--disable update_in_place"):
        exportslim.verify(program, wrong)


def test_an_input_whose_example_is_transposed_is_given_in_that_order():
    if importlib.metadata.version("executorch").startswith(("1.4", "1.5")):
        pytest.skip("only the newest bindings are known to reorder an input")
    program = export(lambda m, x: x + 1, randn(2, 4, 3).mT)
    assert not exportslim.verify(program, exportslim.lower(program), bisect=False).largest_error
