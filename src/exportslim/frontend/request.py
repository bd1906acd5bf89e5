"""The options of ``export``, checked as far as they can be without the checkpoint."""

import os
from dataclasses import dataclass
from typing import Any

from exportslim.backends.target import Target
from exportslim.errors import InputError
from exportslim.lowering.kernels.operator_list import read_operator_list
from exportslim.quantization import quantization_of


@dataclass(frozen=True)
class Request:
    target: Target
    task: str | None
    context: int | None
    chunk: int | None
    image_size: tuple[int, int] | None
    preprocessor: Any
    scheme: str | None
    inputs: Any
    max_error: float | None
    prefer: str
    verify: bool
    tolerance: float | None
    disable: frozenset[str]
    kernels: Any
    max_constant_growth: int | None
    dump_dir: str | os.PathLike[str] | None

    def __post_init__(self) -> None:
        for name, least in (("context", 2), ("chunk", 1)):
            if (value := getattr(self, name)) is not None and not _is_at_least(value, least):
                raise InputError(f"The {name} is {value!r}. Pass a whole number of {least} or more tokens.")
        if (size := self.image_size) is not None and not (
            isinstance(size, tuple | list) and len(size) == 2 and all(_is_at_least(n, 1) for n in size)
        ):
            raise InputError(f"The image size is {size!r}. Pass a height and a width in pixels.")
        for name in ("max_error", "tolerance"):
            if (value := getattr(self, name)) is not None and not (
                isinstance(value, int | float) and value >= 0
            ):
                raise InputError(f"{name} is {value!r}. Pass a number of 0 or more.")
        if self.prefer not in ("speed", "size"):
            raise InputError(f"prefer is {self.prefer!r}. Pass 'speed' or 'size'.")
        if self.scheme is not None:
            quantization_of(self.target, self.scheme)
        elif self.max_error is not None:
            raise InputError("max_error limits the error of quantizing. Pass quantize too, or leave it out.")
        self._check_lowering()

    def _check_lowering(self) -> None:
        """Refuse now what ``lower`` would refuse after minutes of work."""
        from exportslim.lowering.pipeline import check_switches

        if not self.target.can_lower:
            raise InputError(f"exportslim cannot write a .pte for {self.target.name!r}. Pick another target.")
        check_switches(self.disable, [self.target])
        if self.kernels is not None:
            read_operator_list(self.kernels)


def _is_at_least(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least
