"""Comparing what a file or a program returns with what transformers does."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from exportslim.errors import VerificationError, summary_of
from exportslim.verification.execution import Results

_TOLERANCE = 1e-3


class Runner(Protocol):
    """A loaded file, or programs in PyTorch. Either keeps its state from call to call."""

    def run(self, method: str, arguments: Iterable[object]) -> Results: ...


class Pair(NamedTuple):
    """One output of transformers and the runner's, and which it is, in words."""

    where: str
    want: Tensor
    got: Tensor


def compare(pairs: Iterable[Pair], subject: str, tolerance: float | None) -> list[float]:
    """Return each pair's largest difference, as a share of its largest value. Raise if one is too large."""
    limit, errors = _TOLERANCE if tolerance is None else tolerance, []
    try:
        for where, want, got in pairs:
            if want.shape != got.shape:
                raise VerificationError(
                    f"{subject} gives the shape {list(got.shape)} for {where}, and not {list(want.shape)}."
                )
            errors.append(_error(want, got))
            if not errors[-1] <= limit:
                raise VerificationError(
                    f"{subject} differs from transformers in {where}, by {errors[-1]:.2g} of the largest "
                    f"value, above {limit:g}. Nothing was written. To accept that, pass a larger --tolerance."
                )
    except (RuntimeError, IndexError) as error:
        raise VerificationError(
            f"{subject} cannot be compared with transformers. {summary_of(error)}."
        ) from error
    return errors


def agrees(want: Tensor, got: Tensor, tolerance: float | None) -> bool:
    return _error(want, got) <= max(tolerance or 0, _TOLERANCE)


def _error(want: Tensor, got: Tensor) -> float:
    """Masked scores, which are infinite or near the lowest float, do not count as the largest value."""
    want, got = want.double(), got.double()
    differences = (want - got).abs().masked_fill(want == got, 0)
    ordinary = want.abs().masked_fill(~(want.abs() < torch.finfo(torch.float32).max / 4), 0)
    return float(differences.max() / ordinary.max().clamp(min=1e-12))
