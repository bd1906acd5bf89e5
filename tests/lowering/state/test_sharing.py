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


@pytest.mark.parametrize(
    ("first", "why"), [(torch.ones(1), "start at zero"), (torch.zeros(2), "another shape")]
)
def test_state_that_cannot_be_shared_is_named(first, why):
    def counter(start):
        return export(Model(lambda m, x: m.count.add_(x) * 1, count=start), torch.ones(1))

    with pytest.warns(exportslim.LoweringWarning, match=f"'count'.*{why}"):
        exportslim.lower({"a": counter(first), "b": counter(torch.zeros(1))}, "portable")


def test_a_written_attribute_that_is_no_buffer_becomes_one():
    model = Model(lambda m, x: m.held[0].add_(x).to(torch.float32).mul_(2) + 1, alias=torch.ones(2))
    model.held = [model.alias]
    program = torch.export.export(model, (torch.ones(2),), strict=False)
    assert_runs_like(model, exportslim.lower(program).buffer, [(randn(2),), (randn(2),)])
