"""Attention over enough keys that ``lower`` bounds it by its mask, and splits it into tiles."""

import torch

from tests.fuzz.steps import step
from tests.fuzz.vocabulary import Precision
from tests.fuzz.writer import require


def _visible(w, queries, length):
    """Return the text of a mask, from that of the queries' positions. Each query sees its own position."""
    keys, own = f"torch.arange({length})", f"{queries}[:, None]"
    causal = w.pick(
        [f"({keys} <= {own})", f"({own} >= {keys})", f"({keys} < {own} + 1)", f"~({keys} > {own})"]
    )
    window = w.pick([16, 5, 40, 1])
    ways = [causal, f"({causal} & ({keys} > {own} - {window}))", f"(({keys} - {own}).abs() < {window})"]
    ways += [f"({keys} // 32 == {own} // 32)", f"torch.ones({length}, {length}).tril().bool()[{queries}]"]
    ways += [f"({causal} & (({keys} > {own} - {window}) | ({keys} < 2)))"]
    return w.pick([causal, *ways])


def _attend(w, query, key, value, visible):
    require(query.is_finite and key.is_finite and value.is_finite)  # as for short attention
    hidden = w.pick(["-inf", "torch.finfo(torch.float32).min", "-1e9", "-1e4"])
    if query.shape[1] == key.shape[1] and w.chance(3):
        scores = f"({query} @ {key}.mT * 0.25)"
        masked = w.pick(
            [
                f"{scores}.masked_fill(~{visible}, {hidden})",
                f"({scores} + torch.where({visible}, 0.0, {hidden}))",
            ]
        )
        return w.let(f"{masked}.softmax(-1) @ {value}", rounds=True)
    mask = w.pick([visible, f"torch.where({visible}, 0.0, {hidden})"])
    options = f"attn_mask={mask}, enable_gqa={query.shape[1] != key.shape[1]}"
    return w.let(f"F.scaled_dot_product_attention({query}, {key}, {value}, {options})", rounds=True)


@step(3)
def attention_over_a_cache(w):
    require(not w.depth)
    length, depth, heads = w.pick([64, 80, 130, 256]), w.pick([4, 8, 16]), w.pick([1, 2])
    rows = w.pick([1, 1, 3, *w.sizes_equal_in_the_example()[: w.is_dynamic]])
    query = w.operand([1, heads * w.pick([1, 2]), rows, depth])
    start = w.given(f"positions(seed + {w.number(0, 9)}, [1], {length - 9})")
    places, caches = f"({start} + torch.arange({query}.shape[2]))", []
    for _ in range(2):
        # A cache that starts full shows a read of the wrong slot at once.
        shape = [1, heads, length, depth]
        cache = w.stored(w.pick([f"data({w.number(0, 9)}, {shape})", f"torch.zeros({shape})"]), writable=True)
        cache.precision, new = Precision.UNSIGNED, w.operand([1, heads, rows, depth])
        require(new.exact)
        w.write(
            cache, w.pick([f"{cache}.index_copy_(2, {places}, {new})", f"{cache}[:, :, {places}] = {new}"])
        )
        caches.append(cache)
    if w.chance(4):  # The caller passes the mask, so its bounds are found as the program runs.
        ends = f"positions(seed, [], {length})"
        return _attend(w, query, *caches, w.given(f"(torch.arange({length}) <= {ends})[None]"))
    return _attend(w, query, *caches, _visible(w, places, length))


@step(2)
def attention_over_a_long_sequence(w):
    length = w.pick([64, 256, 300, 390])
    query, key, value = (w.input([1, w.pick([1, 1, 2]) if i == 0 else 1, length, 4]) for i in range(3))
    visible = _visible(w, f"torch.arange({length})", length)
    if w.chance(3):
        padding = w.input([length], torch.bool)
        visible = f"({visible} & ({padding} | torch.eye({length}).bool()))"
    _attend(w, query, key, value, visible)


@step(2)
def padded_encoder(w):
    """A layer with enough arithmetic that ``lower`` skips its padded positions, if nothing reads them."""
    require(not w.depth)
    batch, length, width = w.pick([1, 2]), 48, 384
    x, at = w.given(f"data(seed, {[batch, length, width]})"), f"torch.arange({length})"
    ends = f"positions(seed + {w.number(0, 9)}, [{batch}], {length})[:, None]"
    real = w.given(w.pick([f"{at} < {ends}", f"{at} >= {ends}", f"({at} < {ends}) & ({at} % 3 != 1)"]))
    query, key, value, out = (w.stored(f"data({n}, {[width, width]}) / 64") for n in range(4))
    heads = [f"({x} @ {each})[:, None]" for each in (query, key, value)]
    visible = w.pick([f"{real}[:, None, None]", f"({real}[:, None, None] & {real}[:, None, :, None])"])
    mask = w.pick([visible, f"torch.where({visible}, 0.0, torch.finfo(torch.float32).min)"])
    states = (
        f"({x} + F.scaled_dot_product_attention({heads[0]}, {heads[1]}, {heads[2]}, {mask})[:, 0] @ {out})"
    )
    reads = [f"({states} * {real}[..., None]).sum(1)", f"torch.where({real}[..., None], {states}, 0.0)"]
    read = w.pick([*reads, f"{states}[:, {w.pick([0, -1, 7])}]", f"{states}.mean(1)"])
    w.let(f"{read}.unflatten(-1, (8, -1)).mean(-1)", rounds=True)
