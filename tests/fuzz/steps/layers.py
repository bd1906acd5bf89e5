"""Steps with weights: products, convolutions, pooling, norms and attention, and what folds into them."""

import itertools

import torch

from tests.fuzz.steps import step
from tests.fuzz.steps.arithmetic import binary, unary
from tests.fuzz.steps.movement import along, cut, divisors
from tests.fuzz.writer import CHANNELS_LAST, is_static, least, require


def layer_weight(w, shape):
    """A parameter: new, shared with another layer, or computed."""
    kind = w.pick(["new", "new", "shared", "new", "scaled", "transposed", "new", "dynamic"])
    shared = [w.known[name] for name, text in w.state.items() if text.endswith(f" {shape}, torch.float32)")]
    if kind == "shared" and shared:
        return shared[0]
    if kind == "transposed":
        made = w.let(f"{w.weight([shape[1], shape[0], *shape[2:]])}.transpose(0, 1)")
    elif kind == "scaled":
        made = w.let(f"{w.weight(shape)} * 2")
    else:
        return w.input(shape) if kind == "dynamic" else w.weight(shape)
    w.values.remove(made)
    return made


def _bias(w, size):
    return w.weight([size]) if w.chance(2) else None


def _width(w):
    return w.pick([4, 6, 2, 3, 1, 8])


@step(5)
def linear(w, x=None, width=None):
    x, width = x or w.floats(), width or _width(w)
    require(x.rank)
    if w.chance(4):
        return w.let(f"{x} @ {layer_weight(w, [x.shape[-1], width])}")
    return w.let(f"F.linear({x}, {layer_weight(w, [width, x.shape[-1]])}, {_bias(w, width)})")


@step(2)
def layers_then_cut(w):
    """Decomposed, each layer merges the leading axes, of which the cut takes one."""
    x = w.floats(w.pick([3, 4]))
    for _ in range(w.number(1, 2)):
        x = unary(w, linear(w, x))
    cut(w, x)


@step(4)
def product(w):
    x = w.floats()
    require(x.rank > 1)
    *batch, rows, inner = x.shape
    kind = w.pick(["right", "left", "einsum", "added"])
    if kind == "left":
        return w.let(f"{w.operand([*w.broadcasting(batch), w.extent(), rows])} @ {x}")
    other = w.operand([*(w.broadcasting(batch) if kind == "right" else batch), inner, w.extent()])
    if kind == "einsum":
        stack = w.pick(["abcd"[: len(batch)], "..."])
        return w.let(
            f"torch.einsum('{stack}ij,{stack}jk->{w.pick([stack + 'ik', 'ki' + stack])}', {x}, {other})"
        )
    if kind == "added" and len(batch) < 2:
        bias = w.operand(w.broadcasting([*batch, rows, other.shape[-1]]))
        return w.let(f"torch.{'baddbmm' if batch else 'addmm'}({bias}, {x}, {other})")
    return w.let(f"{x} @ {other}")


def image(w):
    if w.chance(2):
        return w.floats(w.pick([4, 4, 3]))
    sides = [w.pick([6, 8, 4, 7, 12, w.extent()]) for _ in range(w.pick([2, 2, 1]))]
    layout = CHANNELS_LAST if len(sides) == 2 and w.chance(3) else ""
    return w.input([w.pick([1, 2, w.extent()]), w.pick([4, 2, 6, 3, 1]), *sides], suffix=layout)


@step(6)
def convolution(w, x=None, width=None):
    x = x or image(w)
    require(x.rank > 2 and x.rank < 6 and is_static(x.shape[1]) and x.shape[1])
    rank, channels = x.rank - 2, x.shape[1]
    groups = w.pick([1, 1, 1, channels, *divisors(channels)[:1]])
    filters = width or (_width(w) if groups == 1 else groups * w.pick([1, 1, 2]))
    groups = 1 if filters % groups else groups
    require(x.is_finite or groups < channels)  # a depthwise kernel spreads a NaN, as the manual says
    kernel = [min(w.pick([1, 3, 2, 3]), least(size) + 1) for size in x.shape[2:]]
    stride, padding = (
        [w.pick([1, 1, 2]) for _ in kernel],
        [w.pick([size // 2, 0, size - 1]) for size in kernel],
    )
    dilation, bias = w.pick([1, 1, 1, 2]), _bias(w, filters)
    if w.chance(8):
        weight = layer_weight(w, [channels, filters // groups, *kernel])
        return w.let(f"F.conv_transpose{rank}d({x}, {weight}, {bias}, {stride}, {padding}, 0, {groups})")
    weight = layer_weight(w, [filters, channels // groups, *kernel])
    require(weight.is_finite)  # a kernel may skip its product with padding, as the manual says
    if w.chance(10):
        stride, padding = 1, "'same'"
    return w.let(f"F.conv{rank}d({x}, {weight}, {bias}, {stride}, {padding}, {dilation}, {groups})")


@step(3)
def pooling(w, x=None):
    x = x or image(w)
    rank, kernel = x.rank - 2, w.pick([2, 3, 1])
    require(0 < rank < 3)
    window = f"{x}, {kernel}, {w.pick([None, 1, 2])}, {w.number(0, kernel // 2)}, ceil_mode={w.chance(5)}"
    ways = [f"max_pool{rank}d({window})", f"avg_pool{rank}d({window}, count_include_pad={w.chance(2)})"]
    ways += [f"adaptive_avg_pool{rank}d({x}, {w.pick([1, 2, x.shape[2:]])})"]
    ways += [f"interpolate({x}, scale_factor={w.pick([2, 1])}, mode='nearest')"]
    ways += [f"interpolate({x}, {w.pick([4, x.shape[2:]])}, mode='{'bi' * (rank - 1)}linear')"]
    way = w.pick([*ways[:2], *ways, f"pixel_shuffle({x}, 2)"])
    require(x.is_finite or "linear" not in way)  # infinity may become NaN there, as the manual says
    return w.let(f"F.{way}", rounds="avg" in way or "linear" in way)


@step(3)
def window_then_cut(w):
    x = image(w)
    for _ in range(w.number(1, 2)):
        x = w.pick([convolution, pooling])(w, x)
    start = w.number(0, 3)
    w.let(
        along(
            x, w.number(2, x.rank - 1), f"{start}:{w.pick([start + 1, start + 2, '', -1])}:{w.number(1, 3)}"
        )
    )


@step(4)
def norm(w, x=None):
    """A large epsilon keeps a flat row from magnifying rounding."""
    x = x or w.floats()
    require(x.rank > 1)
    kind = w.pick(["layer", "batch", "layer", "rms", "group", "instance", "prelu"])
    shape = x.shape[-w.pick([1, 1, 2]) :] if kind in ("layer", "rms") else x.shape[1:2]
    require(is_static(*shape))
    scale, shift = (None if w.chance(4) else w.weight(shape) for _ in range(2))
    if kind == "batch":
        variance = w.stored(f"data(1, {shape}).abs()")
        text = f"batch_norm({x}, {w.weight(shape)}, {variance}, {scale}, {shift}, eps=0.1)"
    else:
        text = {
            "layer": f"layer_norm({x}, {shape}, {scale}, {shift}, 0.1)",
            "rms": f"rms_norm({x}, {shape}, {scale}, 0.1)",
            "group": f"group_norm({x}, {w.pick([1, *divisors(shape[0])])}, {scale}, {shift}, 0.1)",
            "instance": f"instance_norm({x}, eps=0.1)",
            "prelu": f"prelu({x}, {scale or w.weight([1])})",
        }[kind]
    return w.let(f"F.{text}", rounds=kind != "prelu")


@step(1)
def large_depthwise(w):
    x = w.input([1, w.pick([2, 3]), w.pick([8, 7, w.extent()]), w.pick([9, 12])])
    require(x.is_finite)
    kernel = [w.pick([7, 6, 5]), w.pick([7, 9, 6])]
    window = f"{w.pick([1, 2])}, {[w.pick([size // 2, 1]) for size in kernel]}, 1, {x.shape[1]}"
    w.let(f"F.conv2d({x}, {w.weight([x.shape[1], 1, *kernel])}, {_bias(w, x.shape[1])}, {window})")


def _repeated(w, shape, dim, times, kind):
    """A tensor of this shape that holds copies along one axis."""
    x = w.operand([*shape[:dim], shape[dim] // times, *shape[dim + 1 :]])
    if kind == "interleave":
        return w.let(f"{x}.repeat_interleave({times}, {dim})")
    if kind == "tile":
        return w.let(f"{x}.repeat({[times if d == dim else 1 for d in range(x.rank)]})")
    wide = [*x.shape[: dim + 1], times, *x.shape[dim + 1 :]]
    return w.let(f"{x}.unsqueeze({dim + 1}).expand({wide}).flatten({dim}, {dim + 1})")


def _copies(w, x):
    dim = w.pick(dim for dim, size in enumerate(x.shape[:-2]) if is_static(size) and size > 1)
    return dim, w.pick([*divisors(x.shape[dim]), x.shape[dim]]), w.pick(["interleave", "expand", "tile"])


@step(2)
def product_with_copies(w):
    x = w.floats(w.pick([4, 3]))
    (*batch, rows, inner), copies, extent = x.shape, _copies(w, x), w.extent()
    kind = w.pick(["{0} @ {1}", "{0} @ {1}.mT", "{1} @ {0}"])
    matrix = (
        [extent, rows] if kind.startswith("{1}") else [extent, inner] if "mT" in kind else [inner, extent]
    )
    w.let(kind.format(x, _repeated(w, [*batch, *matrix], *copies)))


@step(4)
def attention(w):
    query = w.floats(w.pick([4, 4, 3]))
    (*batch, rows, depth), keys, options = query.shape, w.pick([query.shape[-2], w.extent()]), ""
    shapes = [[*batch, keys, depth], [*batch, keys, w.pick([depth, depth, 3])]]
    kind = w.pick(["plain", "copies", "grouped"])
    if kind == "copies":
        copies = _copies(w, query)
        key, value = (_repeated(w, shape, *copies) for shape in shapes)
    else:
        if kind == "grouped":
            heads, options = w.pick([*divisors(batch[-1]), 1]), ", enable_gqa=True"
            shapes = [[*shape[:-3], heads, *shape[-2:]] for shape in shapes]
        key, value = map(w.operand, shapes)
    require(query.is_finite and key.is_finite and value.is_finite)  # the documented exception
    masking = w.pick(["", "causal", "bool", "additive", "bias"])
    if masking == "causal":
        options += ", is_causal=True"
    elif masking:
        shape = [*w.broadcasting(batch), w.pick([rows, 1]), w.pick([keys, keys, 1])]
        mask = w.operand(shape, torch.float32 if masking == "bias" else torch.bool)
        require(mask.is_finite)
        options += f", attn_mask={f'additive({mask})' if masking == 'additive' else mask}"
    options += w.pick(["", "", ", scale=0.5"])
    mixed = w.let(f"F.scaled_dot_product_attention({query}, {key}, {value}{options})", rounds=True)
    if w.chance(3):
        cut(w, mixed)


def _shuffled(w, x, dim):
    groups = w.pick(divisors(x.shape[dim]))
    if dim == 1 and x.rank > 2 and w.chance(4):
        return w.let(f"F.channel_shuffle({x}, {groups})")
    copy = w.pick(["", ".contiguous()", ".relu()"])
    return w.let(
        f"{x}.unflatten({dim}, [{groups}, -1]).transpose({dim}, {dim + 1}){copy}.flatten({dim}, {dim + 1})"
    )


@step(5)
def shuffle_beside_weights(w):
    layer, x = (linear, w.floats()) if w.chance(3) else (convolution, image(w))
    if not w.chance(3):
        x = layer(w, x, w.pick([4, 6, 8]))
    require(x.rank)
    dim = 1 if layer is convolution else x.rank - 1
    for _ in range(w.number(1, 2)):
        x = w.pick([unary, binary, norm])(w, x) if w.chance(3) else x
        x = _shuffled(w, x, dim)
        if w.chance(3):  # as in ShuffleNet, one half passes by
            halves = w.unpack(f"{x}.chunk(2, {dim})")
            half = layer(w, halves[1], halves[1].shape[dim]) if w.chance(2) else unary(w, halves[1])
            x = w.let(f"torch.cat([{halves[0]}, {half}], {dim})")
    x = w.pick([unary, binary, norm, pooling])(w, x) if w.chance(2) else x
    if not w.chance(4):
        layer(w, x)


@step(2)
def flatten_order(w):
    x = w.floats(w.pick([4, 3]))
    order = [0, *(dim + 1 for dim in w.order(x.rank - 1))]
    linear(w, w.let(f"{x}.permute({order}){w.pick(['', '.relu()'])}.flatten(1)"))


@step(3)
def space_to_depth(w):
    steps = w.pick([[2, 2], [2, 2], [2], [1, 2], [3, 2]])
    sides = [w.pick([step * 2, step * 3, step, w.extent()]) for step in steps]
    x = w.input([w.pick([1, 2, w.extent()]), w.pick([3, 1, 2]), *sides])
    x = unary(w, x) if w.chance(3) else x
    kind = w.pick(["slices", "slices", "unshuffle", "permute"])
    if kind == "slices":
        phases = list(itertools.product(*map(range, steps)))
        phases = [phases[index] for index in w.order(len(phases))] if w.chance(2) else phases
        phases = [phases[-1], *phases[1:]] if w.chance(8) else phases
        indices = [", ".join(map("{}::{}".format, phase, steps)) for phase in phases]
        parts = ", ".join(f"{x}[:, :, {index}]" for index in indices)
        x = w.let(f"torch.cat([{parts}], {w.pick([1, 1, 1, 0, -1])})")
    elif kind == "unshuffle":
        require(
            all(tensor.numel() for tensor in x.tensors)
        )  # eager and export disagree on an empty one's shape
        x = w.let(f"F.pixel_unshuffle({x}, 2)")
    else:
        order = [0, *([1, 3, 5][index] for index in w.order(3)), *w.pick([(2, 4), (2, 4), (4, 2)])]
        x = w.let(f"{x}.unflatten(3, [-1, 2]).unflatten(2, [-1, 2]).permute({order}).flatten(1, 3)")
    if not w.chance(4):
        convolution(w, x)
