import pytest
import torch
import torch.nn.functional as F
from torch import nn

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import assert_runs_like

pytestmark = needs_executorch

LENGTH, HEADS, DEPTH = 128, 2, 64


class Translator(nn.Module):
    """An encoder that fills a cross-attention cache, and a decoder with a cache of its own."""

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(HEADS * DEPTH, HEADS * DEPTH)
        self.register_buffer("memory", torch.zeros(1, LENGTH, HEADS, DEPTH))
        self.register_buffer("cache", torch.zeros(1, LENGTH, HEADS, DEPTH))
        self.requires_grad_(False)

    def heads(self, x):
        return self.project(x).unflatten(-1, (HEADS, DEPTH))

    def encode(self, x):
        self.memory.copy_(self.heads(x))
        return x.sum()

    def decode(self, x, positions):
        self.cache[:, positions] = q = self.heads(x)
        own, memory = self.cache.transpose(1, 2), self.memory.transpose(1, 2)
        q = F.scaled_dot_product_attention(
            q.transpose(1, 2), own, own, torch.arange(LENGTH) <= positions[:, None]
        )
        return F.scaled_dot_product_attention(q, memory, memory)


def tokens(start, stop):
    return randn(1, stop - start, HEADS * DEPTH), torch.arange(start, stop)


def test_methods_share_their_caches_and_their_weights():
    model, source = Translator(), (randn(1, LENGTH, HEADS * DEPTH),)
    wrappers = {  # each gives the buffers other names
        "encode": (Model(lambda m, x: m.a.encode(x), a=model), source),
        "prefill": (Model(lambda m, *xs: m.b.decode(*xs), b=model), tokens(0, 8)),
        "decode": (Model(lambda m, *xs: m.c.decode(*xs), c=model), tokens(8, 9)),
    }
    with pytest.warns(exportslim.LoweringWarning, match="share the buffer"):
        lowered = exportslim.lower({name: torch.export.export(*each) for name, each in wrappers.items()})
    assert len(lowered.buffer) < 1.6 * model.project.weight.nbytes
    first = LoadedMethod(lowered.buffer, "encode")
    for name, inputs in [
        ("encode", source),
        ("prefill", tokens(0, 8)),
        *(("decode", tokens(n, n + 1)) for n in (8, 9)),
    ]:
        (got,) = first.beside(name)(*inputs)  # loaded only now, which must reset nothing
        torch.testing.assert_close(got, wrappers[name][0](*inputs), atol=1e-3, rtol=1e-4)


ONE = torch.ones(2)


def add(m, x):
    return m.count.add_(x) * 1


def read(m, x):
    return (x * 7).cumsum(0) + m.count * 2


def methods_of(count, **bodies):
    """Return methods of one model, each under a wrapper that gives the buffer another name."""
    core = Model(None, count=count)

    def method(name, body):
        return torch.export.export(Model(lambda m, x: body(getattr(m, name), x), **{name: core}), (ONE,))

    return {name: method(name, body) for name, body in bodies.items()}


def counters(*starts):
    return {f"m{n}": export(Model(add, count=start), ONE) for n, start in enumerate(starts)}


def lowered_with_sharing(methods, **options):
    with pytest.warns(exportslim.LoweringWarning, match="share the buffer.*Android and iOS"):
        return exportslim.lower(methods, "portable", **options)


def in_turn(pte, *names):
    """Load each method just before its call, in one memory, and return an element of each result."""
    first = LoadedMethod(pte, names[0])
    return [first.beside(name)(ONE)[0][0].item() for name in names]


def planner(**options):
    from executorch.exir import ExecutorchBackendConfig
    from executorch.exir.passes import MemoryPlanningPass

    return ExecutorchBackendConfig(memory_planning_pass=MemoryPlanningPass(**options))


@pytest.mark.parametrize("start", [0.0, 10.0])
def test_a_shared_buffer_starts_once_whichever_method_comes_first(start):
    lowered = lowered_with_sharing(methods_of(torch.full((2,), start), add=add, read=read))
    assert lowered.report.lowering.shared_state == ("add.count",)
    assert in_turn(lowered.buffer, "add", "read", "add") == [start + 1, 7 + 2 * (start + 1), start + 2]
    assert in_turn(lowered.buffer, "read", "add") == [7 + 2 * start, start + 1]


def test_a_loader_that_shares_no_arena_takes_only_methods_that_share_nothing_with_each_other():
    from executorch.extension.pybindings.portable_lib import _load_for_executorch_from_buffer

    methods = methods_of(torch.zeros(2), add=add, read=read, ignore=lambda m, x: x * 3)
    module = _load_for_executorch_from_buffer(pte := lowered_with_sharing(methods).buffer)
    assert [module.run_method(name, (ONE,))[0][0] for name in ("add", "ignore", "add")] == [1, 3, 2]
    with pytest.raises(RuntimeError):
        module.run_method("read", (ONE,))
    assert in_turn(pte, "add", "ignore", "read") == [1, 3, 9]


@pytest.mark.filterwarnings("error::exportslim.LoweringWarning")
def test_a_method_that_never_reads_a_buffer_does_not_share_it():
    lowered = exportslim.lower(
        methods_of(torch.ones(2), add=add, ignore=lambda m, x: x.cumsum(0)), "portable"
    )
    assert lowered.report.lowering.shared_state == ()
    method = LoadedMethod(lowered.buffer, "add")
    assert [each(ONE)[0][0] for each in (method, method.beside("ignore"), method)] == [2, 1, 3]


def test_an_equal_name_alone_is_refused_unless_the_user_chooses():
    methods = counters(torch.ones(2), torch.ones(2))
    with pytest.raises(exportslim.InputError, match=r"'count'.*share_mutable_buffers=True.*rename"):
        exportslim.lower(methods, "portable")
    by_name = exportslim.lower(methods, "portable", backend_config=planner(share_mutable_buffers=True))
    assert in_turn(by_name.buffer, "m0", "m1") == [2, 3]


@pytest.mark.parametrize("other", [torch.zeros(2), torch.ones(1, 2)])
def test_buffers_that_differ_cannot_be_shared_by_name(other):
    with pytest.raises(exportslim.InputError, match="cannot share the buffer 'count'"):
        exportslim.lower(counters(torch.ones(2), other), backend_config=planner(share_mutable_buffers=True))


def test_one_tensor_is_shared_under_the_users_planner_or_refused():
    methods, config = methods_of(torch.zeros(2), add=add, read=read), planner(alloc_graph_input=False)
    assert in_turn(lowered_with_sharing(methods, backend_config=config).buffer, "add", "read") == [1, 9]
    config.memory_planning_pass = {"add": config.memory_planning_pass}
    with pytest.raises(exportslim.InputError, match="give each its own"):
        exportslim.lower(methods, "portable", backend_config=config)


def test_methods_that_were_optimized_apart_still_share_what_both_write():
    methods = methods_of(torch.zeros(2), first=add, second=add)
    slim = {name: exportslim.optimize(each).program for name, each in methods.items()}
    assert in_turn(lowered_with_sharing(slim).buffer, "first", "second") == [1, 2]


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_method_in_which_optimize_folded_the_state_of_another_is_refused(is_saved, tmp_path):
    methods = methods_of(torch.zeros(2), add=add, read=read)
    methods["read"] = exportslim.optimize(methods["read"]).program
    if is_saved:
        torch.export.save(methods["read"], tmp_path / "read.pt2")
        methods["read"] = torch.export.load(tmp_path / "read.pt2")
    with pytest.raises(exportslim.InputError, match=r"'read' went through optimize alone.*'add' writes it"):
        exportslim.lower(methods, "portable")


def test_a_written_attribute_that_is_no_buffer_becomes_one():
    model = Model(lambda m, x: m.held[0].add_(x).to(torch.float32).mul_(2) + 1, alias=torch.ones(2))
    model.held = [model.alias]
    program = torch.export.export(model, (torch.ones(2),), strict=False)
    lowered = exportslim.lower(program)
    assert_runs_like(model, lowered.buffer, [(randn(2),), (randn(2),)])
    assert list(lowered.edge_programs["forward"].graph_signature.buffers) == ["alias"]
