"""Arithmetic on dynamic sizes means on the runtime what it means in Python."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import sym_float, sym_int, sym_ite, sym_max, sym_min, sym_not
from torch.export import Dim

import exportslim
from exportslim.runtime import LoadedMethod
from tests.kit import Model, export, needs_executorch, randn
from tests.lowering.running import lower_and_check, stock_partitioner

pytestmark = needs_executorch

LENGTH = [{0: Dim.DYNAMIC(min=2, max=64)}]
ROUTES = {"own delegate": dict, "partitioner": lambda: {"partitioner": stock_partitioner()}}


def integers(n):
    k = n - 30
    rounded = [each(k / 4) for each in (math.floor, math.ceil, math.trunc, round, sym_int)]
    divided = [k % 8, k % -8, -n % 8, 100 % -n, -100 % n, k // 8, k // -8, -100 // n]
    bits = [k & 6, k | -8, k & n, k << 2, k >> 2, 1 << n // 2, (k * 10**9) >> n]
    powers = [k**2, k**3, 3 ** (n // 2 + 7), (n % 3 - 1) ** (2 * n), sym_int(n**0.5), sym_int(n ** (1 / 3))]
    others = [
        abs(k),
        -k,
        math.floor(k),
        math.ceil(k),
        sym_min(k, 3),
        sym_max(k, -3),
        torch.sym_sum([n, k, 3]),
    ]
    return [*rounded, *divided, *bits, *powers, *others, sym_ite(k > 0, k, -2 * n)]


def floats(n):
    k = n - 30
    extremes = [sym_min(k / 4, 1.5), sym_max(k / 4, -2), sym_min(k, 2.5), sym_max(32 / n, k / 7)]
    digits = [round(k / 20, 1), round(k / 200, 2), round(k * 2.5, -1), round(k / 4, 0)]
    powers = [torch.sym_sqrt(n), n**-0.5, n**-1, 2.0 ** (k / 2)]
    return [*extremes, *digits, *powers, abs(k / 3), k / 3 % 2.5, k / 3 % -2.5, k / 3 // 2, sym_float(k > 0)]


def truths(n):
    above, even = n > 30, n % 2 == 0
    return [above & even, above | even, sym_not(above), above == even, above != even, n != 9, n / 2 != 4.5]


@pytest.mark.parametrize("numbers", [integers, floats, truths])
def test_every_operator_gives_pythons_result(numbers):
    if numbers is truths and torch.__version__ < "2.14":
        pytest.skip("this release cannot export a comparison of two conditions")
    program = export(lambda x: (-x, *numbers(x.shape[0])), randn(9), dynamic=LENGTH)
    method = LoadedMethod(exportslim.lower(program).buffer)
    for n in range(2, 65):
        assert [(x, type(x)) for x in method(randn(n))[1:]] == [(x, type(x)) for x in numbers(n)], n


def test_a_remainder_of_zero_has_the_sign_of_the_divisor():
    def remainders(n):
        return [n / numerator % divisor for numerator in (2, -2) for divisor in (1.5, -1.5)]

    program = export(lambda x: (-x, *remainders(x.shape[0])), randn(7), dynamic=LENGTH)
    assert repr(list(LoadedMethod(exportslim.lower(program).buffer)(randn(6))[1:])) == repr(remainders(6))


@pytest.mark.parametrize("route", ROUTES)
def test_the_count_of_elements_is_a_product_of_sizes(route):
    def body(m, x):
        doubled = [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")]
        return *doubled, x * torch.ops.aten.sym_numel(x)

    calls, dynamic = [(randn(1, 4, n, 12),) for n in (10, 6, 30)], [{2: Dim("height", min=6, max=30)}]
    lower_and_check(Model(body), calls, dynamic=dynamic, **ROUTES[route]())


@pytest.mark.parametrize("route", ROUTES)
def test_such_numbers_may_be_sizes_also_in_a_branch(route):
    def body(m, x):
        n = x.shape[0]
        side = sym_int(n**0.5)
        scale = sym_min(32 / n, 1.5)
        branch = torch.cond(
            x.sum() > 0, lambda y: y * (-y.shape[0] % 5), lambda y: y + abs(9 - y.shape[0]), (x,)
        )
        resized = [F.interpolate(x[None, None], size) for size in (math.floor(n * 0.75), round(n * scale))]
        return (
            F.pad(x, (0, -n % 8)),
            x.new_ones(side, side),
            branch,
            *resized,
            x * torch.sym_sum([n, n * n, 1]),
        )

    calls = [(randn(n).abs() * sign,) for n, sign in ((30, 1), (64, -1), (17, 1), (6, -1))]
    lower_and_check(Model(body), calls, dynamic=[{0: Dim.DYNAMIC(min=6, max=64)}], **ROUTES[route]())


@pytest.mark.parametrize("route", ROUTES)
def test_a_number_beside_a_tensor_keeps_its_bits_and_its_type(route):
    def body(x):
        n = x.shape[0]
        return (
            x.long() + n * 2**33,
            x.double() * (n / 7),
            x.double() * 0.1 % -0.3,
            (x > 0) * n,
            x[0].int().short() + n,
        )

    method = LoadedMethod(exportslim.lower(export(body, randn(9), dynamic=LENGTH), **ROUTES[route]()).buffer)
    x = randn(11) * 9
    torch.testing.assert_close(method(x), body(x), rtol=0, atol=0)


@pytest.mark.parametrize("route", ROUTES)
def test_a_dynamic_integer_argument_is_passed_as_a_tensor(route):
    model = Model(lambda m, x, n: m.fc(x)[:n] * (-n % 3), fc=torch.nn.Linear(8, 8))
    program = export(model, randn(8, 8), 3, dynamic=[None, Dim.DYNAMIC(min=2, max=7)])
    lowered, x = exportslim.lower(program, **ROUTES[route]()), randn(8, 8)
    for n in (3, 7, 2):
        torch.testing.assert_close(LoadedMethod(lowered.buffer)(x, torch.tensor(n))[0], model(x, n))
    exportslim.verify(program, lowered)


def test_a_constant_that_is_read_as_a_number_makes_the_sizes_static():
    def body(m, x):
        for _ in range(2):  # The second padding depends on the size that the first one gives.
            x = F.pad(x, (m.padding, -(x.shape[0] + m.padding) % m.stride))
        either = torch.cond(x.sum() > 0, lambda y: y + 1, lambda y: y * m.gain.item(), (x,))
        return x[: m.stride.item() + 1] * m.gain.item(), either, x[x > 0], m.stride.item()

    model = Model(body, padding=torch.tensor(6), stride=torch.tensor(4), gain=torch.tensor(0.5))
    lowered = lower_and_check(model, [(randn(9).abs() * sign,) for sign in (1, -1)])
    results = lowered.edge_programs["forward"].graph.output_node().args[0]
    assert [x.meta["val"].shape for x in results[:2]] == [(5,), (24,)]


def test_a_number_from_written_state_is_not_folded():
    def body(m, x):
        twice = m.step * 2
        twice.add_(x.argmax())
        m.count.add_(1)
        return x * m.count.item() + twice.item()

    lower_and_check(Model(body, count=torch.tensor(0), step=torch.tensor(3)), [(randn(5),) for _ in range(3)])
