"""Control flow on the stock runtime.

Partitioners look at one flat graph, and know a weight only as an input of the program. So each
body is lowered as a method of its own, and the pieces are joined afterwards:

    outlining.py    each body becomes a program; a stand-in takes the place of its call
    (ExecuTorch)    all the pieces go to the edge dialect and through the partitioners
    stitching.py    each stand-in becomes a ``cond`` or a ``scan`` over the lowered bodies
    (ExecuTorch)    memory is planned and instructions are emitted
    emission.py     what the planner and the emitter get wrong in a ``scan`` is put right
    while_loops.py  each ``scan`` that stands for a ``while_loop`` gets its exit
"""
