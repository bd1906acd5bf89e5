"""One test for each private API of torch that the optimizer leans on."""

import inspect
import io

import pytest
import sympy
import torch
from torch.export import Dim
from torch.fx.experimental.symbolic_shapes import statically_known_true

from exportslim.graph import private, sizes
from exportslim.graph.editor import Editor
from exportslim.graph.nodes import placeholders, value_of
from tests.kit import calls, export, needs_executorch, randn

aten = torch.ops.aten


@pytest.fixture(scope="module")
def program():
    return export(lambda x, y: x + y, randn(5, 3), randn(5, 3), dynamic=[{0: Dim("n")}] * 2)


@pytest.fixture
def fake(program):
    return value_of(placeholders(program.graph)[0])


def test_every_function_has_a_test_here():
    functions = [
        n for n, f in inspect.getmembers(private, inspect.isfunction) if f.__module__ == private.__name__
    ]
    functions = [name for name in functions if not name.startswith("_")]
    assert [name for name in functions if not any(t.startswith(f"test_{name}_") for t in globals())] == []


def test_base_of_a_view_is_the_tensor_that_it_was_taken_of():
    whole = randn(4)
    assert private.base_of(whole[1:][1:]) is whole and private.base_of(whole) is whole


def guarded_as_even():
    x = value_of(placeholders(export(torch.sin, randn(6), dynamic=[{0: Dim("n")}]).graph)[0])
    assert x.shape[0] % 2 == 0
    return x.fake_mode, x.shape[0]


def test_equalities_guarded_has_a_question_that_the_example_answered():
    mode, size = guarded_as_even()
    assert private.equalities_guarded(mode) == [private.expression_of(size % 2 == 0)]


def test_forget_guards_takes_a_proof_back():
    mode, size = guarded_as_even()
    assert statically_known_true(size % 2 == 0)
    private.forget_guards(mode, private.equalities_guarded(mode))
    assert not statically_known_true(size % 2 == 0) and not statically_known_true(size // 2 * 2 == size)


def test_aten_operator_is_one_overload():
    assert private.aten_operator(aten.add.Tensor) is aten.add.Tensor
    assert [private.aten_operator(other) for other in (aten.add, torch.add, "add")] == [None] * 3


@needs_executorch
def test_aten_operator_unwraps_the_edge_dialect():
    (call,) = calls(export(torch.exp, randn(2), dialect="edge"))
    assert call.target is not aten.exp.default and private.aten_operator(call.target) is aten.exp.default


def test_schema_of_names_arguments_and_writes():
    first = private.schema_of(aten.add_.Tensor).arguments[0]
    assert (first.name, first.alias_info.is_write) == ("self", True)


def test_is_higher_order_knows_cond_from_an_operator():
    assert private.is_higher_order(torch.ops.higher_order.cond) and not private.is_higher_order(
        aten.add.Tensor
    )


def test_is_composite_knows_reshape_from_view():
    assert private.is_composite(aten.reshape.default) and not private.is_composite(aten.view.default)
    assert not private.is_composite(aten.add.int)  # TorchScript's, which the dispatcher has never met


def test_fake_mode_of_prefers_the_mode_that_owns_the_symbols(fake):
    stranger = private.fake_mode_of([randn(2)]).from_tensor(randn(2), static_shapes=True)
    assert private.fake_mode_of([fake, stranger]) is fake.fake_mode is not stranger.fake_mode


def test_belongs_to_holds_for_one_mode_only(fake):
    assert private.belongs_to(fake, fake.fake_mode)
    assert not private.belongs_to(fake, private.fake_mode_of([]))
    assert not private.belongs_to(randn(2), fake.fake_mode)


def test_faking_allocates_nothing_and_adds_no_guard(fake):
    guards = list(fake.fake_mode.shape_env.guards)
    with private.faking(fake.fake_mode):
        assert torch.ones(10**12).numel() == 10**12
        assert fake.shape[0] < 100
    assert fake.fake_mode.shape_env.guards == guards


def test_functionalized_gives_none_in_place_of_a_new_guard():
    @torch.library.custom_op("private::picky", mutates_args=())
    def picky(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    picky.register_fake(torch.empty_like)
    program = export(lambda x: picky(x.add_(1)), randn(5), dynamic=[{0: Dim("n")}])
    mode = value_of(placeholders(program.graph)[0]).fake_mode
    assert private.functionalized(program, mode).graph_signature.user_inputs_to_mutate
    picky.register_fake(lambda x: torch.empty_like(x) if x.shape[0] < 9 else x.clone())
    guards = list(mode.shape_env.guards)
    assert private.functionalized(program, mode) is None
    assert mode.shape_env.guards == guards


def test_storage_id_is_shared_by_views_alone(fake):
    real = randn(5, 3)
    assert (
        private.storage_id(real[1:]) == private.storage_id(real) != private.storage_id(copy := real.clone())
    )
    with private.faking(fake.fake_mode):
        view, copy = fake.t(), fake.clone()
    assert private.storage_id(view) == private.storage_id(fake) != private.storage_id(copy)


def test_expression_of_is_sympy(fake):
    symbol = private.expression_of(fake.shape[0])
    assert isinstance(symbol, sympy.Symbol) and private.expression_of(2 * fake.shape[0]) == 2 * symbol


def test_example_of_is_none_for_a_size_that_depends_on_data(fake):
    (found,) = calls(export(torch.nonzero, randn(4)), "nonzero")
    assert (private.example_of(fake.shape[0]), private.example_of(value_of(found).shape[0])) == (5, None)
    assert private.example_of(3 * value_of(found).shape[0], guess=4) == 12


def test_copy_input_guards_keeps_a_loaded_programs_checks(program):
    torch.export.save(program, file := io.BytesIO())
    loaded = torch.export.load(io.BytesIO(file.getvalue()))
    rebuilt = Editor(loaded).finish_program()
    assert rebuilt._guards_code == loaded._guards_code != []
    with pytest.raises((AssertionError, RuntimeError), match=r"Guard failed|Expected input"):
        rebuilt.module()(randn(4, 3), randn(1, 3))


def test_is_guard_call_finds_the_one_that_module_adds(program):
    nodes = program.module().graph.nodes
    assert [private.is_guard_call(node) for node in nodes if node.op.startswith("call")][:2] == [True, False]


def test_edge_overload_is_the_target_that_to_edge_gives():
    (call,) = calls(export(torch.exp, randn(2), dialect="edge"))
    assert private.edge_overload(torch.ops.aten.exp.default) is call.target


def test_faking_without_guards_refuses_a_question_about_a_dynamic_size():
    (call,) = calls(export(torch.exp, randn(4), dynamic=[{0: torch.export.Dim("n", max=9)}]))
    value = call.meta["val"]
    with private.faking_without_guards(private.fake_mode_of([value])):
        assert isinstance(value.sin().shape[0], torch.SymInt)
        with pytest.raises(private.SIZE_ERRORS):
            bool(value.shape[0] == 4)


def test_new_symbol_keeps_its_name_and_its_limits():
    mode = private.fake_mode_of([])
    name = private.new_symbol(mode, 2, 9)
    with private.faking(mode):
        size = private.symbol_named(torch.empty(1), name)
    assert (
        str(size) == name and sizes.at_most(2, size) and sizes.at_most(size, 9) and not sizes.at_most(size, 8)
    )
    assert not mode.shape_env.pending_fresh_unbacked_symbols
    assert private.expression_of(size) in mode.shape_env.unbacked_renamings


def test_symbol_named_gives_the_same_size_each_time(fake):
    name = private.new_symbol(fake.fake_mode, 1, 64)
    assert statically_known_true(private.symbol_named(fake, name) == private.symbol_named(fake, name))


def test_ignoring_new_symbols_leaves_none_to_bind(fake):
    with private.ignoring_new_symbols(fake.fake_mode), private.faking(fake.fake_mode):
        assert sizes.depends_on_data(fake.nonzero().shape[0])
    assert not fake.fake_mode.shape_env.pending_fresh_unbacked_symbols


def test_interval_of_bounds_an_expression():
    n = sympy.Symbol("n", integer=True)
    assert private.interval_of(10 - 2 * n, [(n, 1, 4)]) == (2, 8)


def test_is_function_transform_finds_vmap(program):
    mapped = export(torch.vmap(torch.sin), randn(2, 3))
    assert any(map(private.is_function_transform, mapped.graph.nodes))
    assert not any(map(private.is_function_transform, program.graph.nodes))


def test_the_base_of_a_view_is_its_tensor():
    x = torch.ones(2, 3)
    assert private.base_of(x[1:].mT) is x and private.base_of(x) is x


def test_without_convolution_libraries_a_batch_gets_no_guard():
    program = export(
        lambda x, w: x + w.sum(), randn(3, 4, 5, 5), randn(4, 4, 1, 1), dynamic=[{0: Dim("n")}, None]
    )
    x, weight = map(value_of, placeholders(program.graph))
    before = list(x.fake_mode.shape_env.guards)
    with private.without_convolution_libraries(), x.fake_mode:
        assert torch.conv2d(x, weight).shape[1] == 4
    assert x.fake_mode.shape_env.guards == before and torch.backends.mkldnn.enabled
