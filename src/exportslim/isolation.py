"""Keeping a call of exportslim apart from the rest of the process."""

import contextlib
import gc
import logging
import threading
import warnings
from collections.abc import Iterator

_lock = threading.RLock()
# A graph is many small objects that live long. At Python's own threshold, the collector walks them all again
# and again, which takes a tenth of the time and grows faster than the graph.
_OBJECTS_BETWEEN_COLLECTIONS = 50_000


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run alone, and leave the root logger, the warning filters and the garbage collector as they were.

    Torch traces with state that the whole process shares, so calls from several threads take turns.
    ExecuTorch and the libraries that it imports configure logging and warnings as a side effect.
    """
    root, stand_in = logging.getLogger(), logging.lastResort or logging.NullHandler()
    with _lock, warnings.catch_warnings(), contextlib.ExitStack() as undo:
        undo.callback(root.setLevel, root.level)
        undo.callback(gc.set_threshold, *(thresholds := gc.get_threshold()))
        if 0 < thresholds[0] < _OBJECTS_BETWEEN_COLLECTIONS:
            gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        if not root.handlers:  # With one in place, a library's ``basicConfig`` does nothing.
            root.addHandler(stand_in)
            undo.callback(root.removeHandler, stand_in)
        yield
