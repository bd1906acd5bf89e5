"""Undoing what a retrace took from the example for no reason of the program's.

Torch asks whether a view that a program returns has the sizes of its base, and keeps the answer as a guard.
From an even example it then "proves" that ``x[n % 2 :]`` is all of ``x``.
"""

from collections.abc import Iterable

import sympy
import torch
from torch.fx import Node

from exportslim.graph import private, sizes
from exportslim.graph.nodes import is_tensor, name_of, shape_of, source_of


def forget_that_slices_are_whole(nodes: Iterable[Node], mode: private.FakeTensorMode | None) -> None:
    if not (guarded := private.equalities_guarded(mode)):
        return
    slices = (node for node in nodes if name_of(node) in ("slice", "narrow") and is_tensor(node))
    cut = {
        sympy.expand(sign * (_expression(whole) - _expression(part)))
        for node in slices
        for whole, part in zip(shape_of(source_of(node)), shape_of(node), strict=True)
        for sign in (1, -1)
    }
    if doubted := [each for each in guarded if sympy.expand(each.lhs - each.rhs) in cut - {0}]:
        assert mode
        private.forget_guards(mode, doubted)


def _expression(size: sizes.Size) -> sympy.Expr:
    return private.expression_of(size) if isinstance(size, torch.SymInt) else sympy.Integer(size)
