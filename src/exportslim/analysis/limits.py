"""The largest programs that exportslim takes, far above what real models need."""

from torch.fx import GraphModule

from exportslim.errors import InputError

MOST_NODES = 1_000_000
DEEPEST_NESTING = 32


def check_limits(module: GraphModule) -> None:
    nodes, level = 0, [module]
    for _ in range(DEEPEST_NESTING + 1):
        nodes += sum(len(graph.graph.nodes) for graph in level)
        level = [child for graph in level for child in graph.children() if isinstance(child, GraphModule)]
    if level:
        raise InputError(
            f"Control flow is nested more than {DEEPEST_NESTING} deep. Flatten it, or export its parts."
        )
    if nodes > MOST_NODES:
        raise InputError(
            f"The program has {nodes:,} nodes, over the limit of {MOST_NODES:,}. "
            "Write its unrolled loops with scan or while_loop, or export its parts."
        )
