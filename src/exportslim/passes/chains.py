"""Collapse a chain of reshapes, permutes and expands to the least that its index map needs.

    x.permute(2, 0, 1).reshape(8, 24).t().reshape(4, 6, 8)    ->    x
    (x.expand(8, -1, -1) * 0.5).transpose(1, 2)               ->    (x * 0.5).transpose(1, 2).expand(...)

An operator that treats every element alike does not end a chain: the movement goes to the side of
it where it costs least.
"""

from dataclasses import dataclass

from torch.fx import Node

from exportslim.analysis.identity import key_of
from exportslim.analysis.index_maps import is_mapped, map_of
from exportslim.driver.context import Context
from exportslim.driver.movement import MovementPlan, plan_movement
from exportslim.graph import sizes
from exportslim.graph.nodes import arguments, dtype_of, rank_of, shape_of, source_of
from exportslim.ops.elementwise import is_uniform, runs_at_rank
from exportslim.ops.families import is_reshape
from exportslim.ops.qdq import is_qdq_edge
from exportslim.ops.work import work_of

_LONGEST = 8  # earlier nodes have been collapsed already


@dataclass
class _Plan:
    chain: list[Node]
    movement: MovementPlan
    place: int  # how many of the uniform operators come before the movement
    saving: tuple[float, int]  # in cost, then in nodes


def collapse_chains(context: Context) -> None:
    for node in context.candidates(is_mapped):
        if context.costs.is_static(node) or any(is_qdq_edge(node, user) for user in node.users):
            continue
        chain = _chain_above(context, node)
        plans = (_plan(context, chain[start:]) for start in range(len(chain)) if is_mapped(chain[start]))
        if plan := next((plan for plan in plans if plan and plan.saving > (0, 0)), None):
            _apply(context, plan)


def _chain_above(context: Context, node: Node) -> list[Node]:
    chain, shared = [node], False
    while len(chain) < _LONGEST and context.is_free(above := source_of(chain[0])):
        shared |= len(above.users) > 1
        # A shared node stays, so its movement may be repeated for free but its arithmetic may not.
        if not (is_mapped(above) or (not shared and is_uniform(above))) or is_qdq_edge(
            source_of(above), above
        ):
            break
        if (context.can_cross and not context.can_cross(above)) or not _means_the_same(context, above, node):
            break
        chain.insert(0, above)
    return chain


def _means_the_same(context: Context, a: Node, b: Node) -> bool:
    key = context.target.semantic_key
    return key is None or key_of(key(a)) == key_of(key(b))


def _plan(context: Context, chain: list[Node]) -> _Plan | None:
    source, end = source_of(chain[0]), chain[-1]
    uniform = [node for node in chain if not is_mapped(node)]
    if (len(chain) == 1 and is_reshape(end)) or (uniform and not (rank_of(source) and rank_of(end))):
        return None
    if (moves := map_of(chain)) is None:
        return None
    first_dying = max((i + 1 for i, node in enumerate(chain[:-1]) if len(node.users) > 1), default=0)
    dying = chain[first_dying:]
    before, best = sum(map(context.costs.of, dying)), None
    for place in reversed(range(len(uniform) + 1)):
        ranks = [rank_of(source if i < place else end) for i in range(len(uniform))]
        if not all(map(runs_at_rank, uniform, ranks)):
            continue
        dtype = dtype_of(uniform[place - 1] if place else source)
        if (movement := plan_movement(context, moves, shape_of(source), shape_of(end), dtype)) is None:
            return None
        if len(chain) == 1 and movement.expanded is not None:  # It would only be the same expand again.
            return None
        after = movement.cost(context, dtype)
        after += sum(_cost_on(context, node, source if i < place else end) for i, node in enumerate(uniform))
        nodes = len(dying) - len(uniform) - movement.nodes(shape_of(source))
        saving = (round(before - after, 6), nodes)
        if best is None or saving > best.saving:
            best = _Plan(chain, movement, place, saving)
    return best


def _cost_on(context: Context, node: Node, like: Node) -> float:
    work = work_of(node)
    assert work
    share = sizes.hinted_numel(shape_of(like)) / sizes.hinted_numel(shape_of(node))
    return context.costs.of(node) if share == 1 else context.costs.of_work(work.scaled(share))


def _apply(context: Context, plan: _Plan) -> None:
    end, x = plan.chain[-1], source_of(plan.chain[0])
    builder = context.builder(end)
    uniform = [node for node in plan.chain if not is_mapped(node)]
    for place in range(len(uniform) + 1):
        if place == plan.place:
            x = plan.movement.build(builder, x)
        if place < len(uniform):
            x = builder.rebuild(uniform[place], {next(iter(arguments(uniform[place]))): x})
    context.replace(end, x, "collapsed a chain of reshapes, permutes and expands")
