"""Writing a program line by line. Each line runs as it is written, so the next knows its shapes."""

import contextlib
import itertools
import math
import re
from dataclasses import dataclass, field

import torch
from hypothesis import strategies as st

from tests.fuzz.vocabulary import SIZES, Precision, namespace, scope_of

_NAME = re.compile(r"\b[xwv]\d+\b")
# What sums, or picks the larger of two zeros, and so leaves the sign of a zero to the kernel.
_LOSES_SIGN = re.compile(
    r"sum|mm\(|@|linear|conv|relu|clamp|max|min|hardtanh|sort|topk|pool|sign|%|alpha|Q\.|index_add|\bm\d+\("
)
CHANNELS_LAST = ".contiguous(memory_format=torch.channels_last)"
_EXTENTS = (2, 3, 4, 1, 6, 4, 2, 8, 5, 6)
_LONG_EXTENTS = (17, 64, 33, 70, 130)  # past one vector of each kernel, and with a remainder
MOST_ELEMENTS, _HIGHEST_RANK = 6000, 6
# Multiples of the grid up to the bound leave float32 bits to spare, so no sum of them rounds.
_GRID, _LARGEST_EXACT, _LARGEST_ROUNDED = 1024, 256, 64


class Misfit(Exception):
    """The step does not suit the values at hand. What it wrote so far stays."""


def require(condition):
    if not condition:
        raise Misfit


@dataclass(frozen=True, repr=False)
class Dynamic:
    """A size that differs between calls. It prints as the code that reads it."""

    sizes: tuple
    text: str = field(compare=False)

    def __repr__(self):
        return self.text


_SYMBOLS = [Dynamic(tuple(eval(text, {}, sizes) for sizes in SIZES), text) for text in ("n", "k", "2 * n")]


def is_static(*sizes):
    return all(isinstance(size, int) for size in sizes)


def least(size):
    return size if is_static(size) else min(size.sizes)


def most(size):
    return size if is_static(size) else max(size.sizes)


@dataclass(eq=False, repr=False)
class Value:
    """A variable of the program. It prints as its name."""

    name: str
    tensors: list  # one for each call
    precision: Precision
    writable: bool

    def __post_init__(self):
        by_axis = enumerate(zip(*(tensor.shape for tensor in self.tensors), strict=True))
        self.shape = [s[0] if len(set(s)) == 1 else Dynamic(s, f"{self.name}.shape[{d}]") for d, s in by_axis]
        self.rank, self.dtype = len(self.shape), self.tensors[0].dtype

    def __repr__(self):
        return self.name

    @property
    def exact(self):
        return self.precision >= Precision.UNSIGNED

    @property
    def is_finite(self):
        return all(tensor.isfinite().all() for tensor in self.tensors)

    def shares_memory_with(self, other):
        return self.tensors[0].untyped_storage() is other.tensors[0].untyped_storage()


class Writer:
    def __init__(self, draw):
        self.draw = draw
        self.is_dynamic, self.has_empties = self.chance(5), self.chance(12)
        self.has_specials, self.has_long_axes = self.chance(8), self.chance(5)
        self.calls = [namespace() for _ in SIZES[: 3 if self.is_dynamic else 2]]
        self.inputs, self.state, self.dynamic_axes = {}, {}, {}
        self.lines, self.values, self.depth = [], [], 0
        self.known, self.read = {}, set()
        self._numbers, self._axis = itertools.count(), 0

    # ---- choices, each of which shrinks toward its first option

    def number(self, low, high):
        # From 100 up Hypothesis favours numbers in our source, so an edit would change a seed.
        if high >= 100:
            return low + (self.number(0, 99) * 100 + self.number(0, 99)) * (high - low + 1) // 100**2
        return self.draw(st.integers(low, high))

    def pick(self, options):
        options = list(options)
        require(options)
        return options[self.number(0, len(options) - 1)]

    def chance(self, one_in):
        return self.number(1, one_in) == one_in

    def order(self, rank):
        left = list(range(rank))
        return [left.pop(self.number(0, len(left) - 1)) for _ in range(rank)]

    def extent(self):
        if self.is_dynamic and self.chance(3):
            return self.pick(_SYMBOLS)
        if self.has_long_axes and self.chance(4):
            return self.pick(_LONG_EXTENTS)
        return 0 if self.has_empties and self.chance(6) else self.pick(_EXTENTS)

    def sizes_equal_in_the_example(self):
        """Two that differ in every other call."""
        return [_SYMBOLS[0], self.pick([_SYMBOLS[1], SIZES[0]["n"]])]

    def axis(self, x, wanted=lambda size: True):
        """Counted from either end. Often the last one chosen, since steps on one axis interact most."""
        dims = [dim for dim, size in enumerate(x.shape) if wanted(size)]
        dim = self._axis = self._axis if self._axis in dims and self.chance(3) else self.pick(dims)
        return dim - x.rank if self.chance(3) else dim

    # ---- values to work on

    def value(self, wanted=lambda x: True):
        """Mostly the latest that suits, so that programs are deep as well as wide."""
        suitable = [x for x in reversed(self.values) if wanted(x)]
        return self.pick(suitable if self.chance(4) else suitable[:1])

    def floats(self, rank=None):
        x = self.value()
        if x.dtype != torch.float32:
            x = self.let(f"{x}.float()")
        if rank is None or x.rank == rank:
            return x
        if x.rank > rank:
            dim = self.number(0, rank - 1)
            return self.let(f"{x}.flatten({dim}, {dim + x.rank - rank})")
        return self.let(f"{x}[{'None, ' * (rank - x.rank)}]")

    def operand(self, shape, dtype=torch.float32):
        """A value of this shape: an old one, permuted if need be, or else a new one."""
        shape = list(shape)
        alike = [
            x for x in reversed(self.values) if x.dtype == dtype and _order_onto(x.shape, shape) is not None
        ]
        if alike and not self.chance(3):
            x = self.pick(alike)
        else:
            stored_as = [shape[dim] for dim in self.order(len(shape))] if self.chance(2) else shape
            x = (
                self.weight(stored_as, dtype)
                if is_static(*shape) and self.chance(3)
                else self.input(stored_as, dtype)
            )
        return x if x.shape == shape else self.let(f"{x}.permute({_order_onto(x.shape, shape)})")

    def broadcasting(self, shape):
        """A shape that broadcasts to this one."""
        if not self.chance(2):
            return shape
        return [1 if self.chance(3) else size for size in shape[self.number(0, len(shape)) :]]

    def input(self, shape, dtype=torch.float32, suffix=""):
        require(all(is_static(size) or size in _SYMBOLS for size in shape))
        require(math.prod(map(least, shape)) <= MOST_ELEMENTS)
        shape = [size if is_static(size) else _SYMBOLS[_SYMBOLS.index(size)] for size in shape]
        text = f"data(seed + {next(self._numbers)}, {shape}, {dtype})"
        text = f"with_specials({text}, is_last)" if self.has_specials else text
        return self.given(text + suffix, {dim: size for dim, size in enumerate(shape) if not is_static(size)})

    def given(self, text, dynamic_axes=None):
        """An input, which this text makes for each call."""
        name = self.name("x")
        self.inputs[name], self.dynamic_axes[name] = text, dynamic_axes or {}
        scopes = [scope_of(index, call is self.calls[-1]) for index, call in enumerate(self.calls)]
        return self.bind(name, [eval(text, *each) for each in zip(self.calls, scopes, strict=True)])

    def weight(self, shape, dtype=torch.float32):
        require(is_static(*shape) and math.prod(shape) <= MOST_ELEMENTS)
        return self.stored(f"weight({next(self._numbers)}, {list(shape)}, {dtype})")

    def stored(self, text, writable=False):
        """A parameter, or else a buffer."""
        name = self.name("w")
        self.state[name] = text
        return self.bind(name, self.evaluate(text), writable=writable)

    def module(self, text):
        """The name of a new ``nn.Module``, which a body of control flow could not take as an operand."""
        require(not self.depth)
        name = self.name("m")
        self.state[name] = text = f"layer({name[1:]}, {text})"
        for call, made in zip(self.calls, self.evaluate(text), strict=True):
            call[name] = made
        return name

    # ---- writing

    def name(self, prefix):
        return f"{prefix}{next(self._numbers)}"

    def bind(self, name, tensors, precision=Precision.BITWISE, writable=True):
        for call, tensor in zip(self.calls, tensors, strict=True):
            call[name] = tensor
        self.known[name] = Value(name, tensors, precision, writable)
        return self.known[name]

    def evaluate(self, text, run=eval):
        try:
            return [run(text, call) for call in self.calls]
        except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError) as refusal:
            raise Misfit from refusal

    def let(self, text, rounds=False, at_most=Precision.BITWISE):
        """A new variable. ``rounds`` says that even exact operands may give a rounded result."""
        at_most = min(at_most, Precision.ROUNDED) if rounds else at_most
        return self._assign(text, [[tensor] for tensor in self.evaluate(text)], at_most, "")[0]

    def unpack(self, text, at_most=Precision.BITWISE):
        return self._assign(text, self.evaluate(text), at_most, ",")

    def define(self, name, text):
        """Write a line that gives a name to a number."""
        self.evaluate(line := f"{name} = {text}", exec)
        self.lines.append(line)

    def write(self, target, text):
        """A statement that writes the target in place."""
        self.evaluate(text, exec)
        self.lines.append(text)
        precision = self._precision_of(text)
        for x in filter(target.shares_memory_with, self.known.values()):
            x.precision = min(x.precision, precision)

    def mentioned(self, text):
        return [self.known[name] for name in dict.fromkeys(_NAME.findall(text))]

    def _precision_of(self, text):
        own = Precision.UNSIGNED if _LOSES_SIGN.search(text) else Precision.BITWISE
        return min([own, *(x.precision for x in self.mentioned(text))])

    def _assign(self, text, results, at_most, comma):
        require(len(set(map(len, results))) == 1 and results[0])
        operands, made = self.mentioned(text), []
        # Infinity times a value that is zero in one rounding alone is NaN in that one alone.
        require(all(a.is_finite or b.exact for a, b in itertools.permutations(operands, 2)))
        for tensors in zip(*results, strict=True):
            require(len({tensor.dim() for tensor in tensors}) == 1)
            by_values = Precision.BITWISE if all(map(_is_on_the_grid, tensors)) else Precision.ROUNDED
            precision = min(at_most, by_values, self._precision_of(text))
            require(all(_is_tame(tensor, precision >= Precision.UNSIGNED) for tensor in tensors))
            require(all(x.is_finite for x in operands) or not _casts_to_integers(text, tensors[0]))
            new = self.bind(self.name("v"), list(tensors), precision)
            # Export would specialize a dynamic size that can be 0 or 1.
            require(all(is_static(size) or least(size) > 1 for size in new.shape))
            viewed = [x for x in operands if new.shares_memory_with(x)]
            new.writable = all(x.writable for x in viewed) and 0 not in tensors[0].stride()
            made.append(new)
        self.lines.append(f"{', '.join(map(str, made))}{comma} = {text}")
        self.values += made
        self.read.update(operands)
        return made

    @contextlib.contextmanager
    def body(self, parameters):
        """Lines go to the list that this gives, and see the parameters as the latest values."""
        outer = self.lines, self.values
        self.lines, self.values, self.depth = [], self.values + parameters, self.depth + 1
        try:
            yield self.lines
        finally:
            (self.lines, self.values), self.depth = outer, self.depth - 1


def _order_onto(shape, wanted):
    left = dict(enumerate(shape))
    order = []
    for size in wanted:
        order.append(next((dim for dim in left if left[dim] == size), None))
        left.pop(order[-1], None)
    return None if left or None in order else order


def _casts_to_integers(text, result):
    """Such a cast of NaN or infinity is undefined."""
    is_integer = not result.is_floating_point() and result.dtype is not torch.bool
    return is_integer and re.search(r"\.to\(|type_as|quantize|view\(torch", text)


def _finite_part(tensor):
    return tensor.double().nan_to_num(nan=0, posinf=0, neginf=0)


def _is_on_the_grid(tensor):
    return not tensor.is_floating_point() or not (_finite_part(tensor) * _GRID).frac().any()


def _is_tame(tensor, exact):
    """Rounding must stay small: it may reach neither a large value nor a coarse dtype."""
    if tensor.numel() > MOST_ELEMENTS or tensor.dim() > _HIGHEST_RANK:
        return False
    is_fine = tensor.dtype in (torch.float32, torch.float64)
    bound = _LARGEST_EXACT if exact else _LARGEST_ROUNDED
    return (exact or is_fine) and bool((_finite_part(tensor).abs() <= bound).all())
