"""Control flow for tests, through the operators themselves: the wrappers compile, which takes seconds."""

import torch
from torch._higher_order_ops.map import map_impl
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op


def cond(predicate, if_true, if_false, *operands):
    """Branches give one tensor or a tuple. They must take every tensor that they read as an operand."""
    results = torch.ops.higher_order.cond(predicate, _tupled(if_true), _tupled(if_false), operands)
    return results[0] if len(results) == 1 else results


def mapped(body, xs, *operands):
    return map_impl(_tupled(body), [xs], list(operands))[0]


def scan(body, carries, xs, *operands):
    """``body(*carries, row, *operands)`` gives the carries, and then what is stacked."""
    return scan_op(_tupled(body), list(carries), [xs], operands)


def repeat(trips, body, carries, *operands):
    """A ``while_loop`` of ``trips``, a tensor: ``body(*carries, *operands)`` gives the carries."""
    step = lambda left, *rest: (left - 1, *_tupled(body)(*rest))
    return while_loop_op(lambda left, *_: left > 0, step, (trips, *carries), operands)[1:]


def _tupled(body):
    return lambda *operands: tuple(out) if isinstance(out := body(*operands), tuple | list) else (out,)
