"""Writing the graph to a folder as passes and stages change it, for ``diff`` to compare."""

import os
import re
from pathlib import Path

from torch.fx import GraphModule

from exportslim.errors import InputError
from exportslim.files import atomic_write

_DUMP = re.compile(r"\d{4,}_\w+\.fx\.txt")


class Dumps:
    """Numbered files, such as ``0003_slices.fx.txt``. Those of an earlier run are removed."""

    def __init__(self, folder: str | os.PathLike[str]):
        if not isinstance(folder, str | os.PathLike):
            raise InputError(f"dump_dir is {folder!r}. Pass the path of a folder.")
        self._folder, self._count, self._last = Path(folder), 0, ""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            for old in [file for file in self._folder.iterdir() if _DUMP.fullmatch(file.name)]:
                old.unlink()
        except OSError as error:
            raise InputError(
                f"Cannot dump graphs to {folder}: {error.strerror}. Name a folder that is writable."
            ) from error

    def write(self, step: str, text: str, heading: str = "") -> None:
        name = re.sub(r"\W", "_", step)
        with atomic_write(self._folder / f"{self._count:04}_{name}.fx.txt") as file:
            file.write((heading + text).encode())
        self._count, self._last = self._count + 1, text

    def write_if_changed(self, step: str, text: str) -> None:
        if text != self._last:
            self.write(step, text)


def listing_of(module: GraphModule) -> str:
    """Return a graph and its bodies as text."""
    return module.print_readable(print_output=False, include_stride=True)
