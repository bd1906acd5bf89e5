"""Control flow on the stock runtime.

Partitioners look at one flat graph, and know a weight only as an input of the program. So each
body is lowered as a method of its own, and the pieces are joined afterwards:

    outlining.py    Each body becomes a program, and a stand-in takes the place of its call.
    (other stages)  Each piece is legalized, delegated and taken to the edge dialect.
    stitching.py    Each stand-in becomes a ``cond`` or a ``scan`` over the lowered bodies.

The hooks and patches in ``executorch/`` then mend what the planner and the emitter get wrong in a ``scan``.
"""
