"""Steps that compute on dynamic sizes, where each operator must mean what it means in Python."""

from tests.fuzz.steps import step
from tests.fuzz.steps.movement import along
from tests.fuzz.writer import is_static, require

_OF_ONE_INTEGER = ["-{}", "abs({})", "({}) ** 2", "({} << 2)", "({} >> 1)"]
_OF_TWO_INTEGERS = [
    f"({{}} {operator} {{}})" for operator in ("+", "-", "*", "//", "%", "//", "%", "&", "|", "^")
]
_OF_TWO_INTEGERS += ["torch.sym_min({}, {})", "torch.sym_max({}, {})"]
_ROUNDINGS = ["math.floor({})", "math.ceil({})", "math.trunc({})", "round({})", "torch.sym_int({})"]
_OF_ONE_FLOAT = ["-{}", "abs({})", "({} * 0.75)", "({} - 2.5)", "({} // 2.0)", "({} % 1.5)", "({}) ** 2"]
_OF_ONE_FLOAT += ["torch.sym_min({}, 1.25)", "torch.sym_max({}, -1.25)"]


def _integer(w, sizes, depth):
    """Return the text of an integer that depends on a size. About half of the operands are negative."""
    if not depth:
        return w.pick(["{}", "-{}", "({} - 7)", "(5 - {})"]).format(w.pick(sizes))
    kind, left = w.pick(["two", "two", "one", "rounded", "chosen"]), _integer(w, sizes, depth - 1)
    if kind == "one":
        return w.pick(_OF_ONE_INTEGER).format(left)
    if kind == "rounded":
        return w.pick(_ROUNDINGS).format(_float(w, sizes, depth - 1))
    right = w.pick([3, -3, 8, -2, _integer(w, sizes, 0)])
    if kind == "chosen":
        test = f"{left} {w.pick(['<', '>=', '==', '!='])} {right}"
        return f"torch.sym_ite({test}, {_integer(w, sizes, 0)}, {left})"
    return w.pick(_OF_TWO_INTEGERS).format(*w.pick([(left, right), (left, right), (right, left)]))


def _float(w, sizes, depth):
    if depth and w.chance(2):
        return w.pick(_OF_ONE_FLOAT).format(_float(w, sizes, depth - 1))
    ways = ["({} / 4)", "({} / -2)", "torch.sym_float({})", "torch.sym_sqrt(abs({}))", "(abs({}) ** 0.5)"]
    return w.pick(ways).format(_integer(w, sizes, depth))


@step(6)
def arithmetic_on_sizes(w):
    require(w.is_dynamic and not w.depth)
    x = w.floats()
    if is_static(*x.shape):
        x = w.input([w.sizes_equal_in_the_example()[0], w.extent()])
    sizes, depth = [size for size in x.shape if not is_static(size)], w.number(1, 2)
    use = w.pick(["added", "scaled", "filled", "padded", "cut"])
    number = w.name("size")
    w.define(number, (_float if use == "scaled" else _integer)(w, sizes, depth))
    if use == "scaled":
        return w.let(f"{x} * {number}", rounds=True)
    if use == "filled":
        return w.let(f"torch.full([2], {number}, dtype=torch.int64)")
    if use == "padded":
        return w.let(f"F.pad({x}, (0, {number} % 4))")
    return w.let(along(x, w.axis(x) % x.rank, f"{number} % 2:") if use == "cut" else f"{x} + {number}")
