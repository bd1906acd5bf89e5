"""Keeping a call of exportslim apart from the rest of the process."""

import contextlib
import logging
import threading
import warnings
from collections.abc import Iterator

_lock = threading.RLock()


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Run alone, and leave the root logger and the warning filters as they were.

    Torch traces with state that the whole process shares, so calls from several threads take turns.
    ExecuTorch and the libraries that it imports configure logging and warnings as a side effect.
    """
    root, stand_in = logging.getLogger(), logging.lastResort or logging.NullHandler()
    with _lock, warnings.catch_warnings(), contextlib.ExitStack() as undo:
        undo.callback(root.setLevel, root.level)
        if not root.handlers:  # With one in place, a library's ``basicConfig`` does nothing.
            root.addHandler(stand_in)
            undo.callback(root.removeHandler, stand_in)
        yield
