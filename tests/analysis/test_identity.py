import dataclasses

import numpy
import torch

from exportslim.analysis.identity import key_of


@dataclasses.dataclass
class Scales:
    values: list


def test_values_that_only_compare_equal_have_different_keys():
    values = [
        1,
        1.0,
        True,
        1 + 0j,
        0.0,
        -0.0,
        torch.tensor(1),
        torch.tensor(1.0),
        torch.tensor([1.0]),
        [1],
        [1.0],
    ]
    assert len(set(map(key_of, values))) == len(values)


def test_unhashable_values_are_keyed_by_content():
    def key(scale):
        return key_of(
            {0: Scales([scale, float("nan")]), "more": [numpy.full(2, scale), torch.ones(2), {scale}]}
        )

    assert len({key(0.5), key(0.5), key(0.25)}) == 2
