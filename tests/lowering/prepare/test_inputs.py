import pytest
import torch

import exportslim
from tests.kit import export, needs_executorch, randn

pytestmark = needs_executorch


@pytest.mark.parametrize("body", [lambda x: x.cumsum(0) * 2, lambda x: x.mT.view(-1).cumsum(0)])
def test_a_file_takes_contiguous_data_whatever_strides_the_example_had(body):
    from exportslim.lowering.executorch.private import parsed
    from exportslim.runtime import LoadedMethod

    x = randn(3, 5).mT
    pte = exportslim.lower(export(body, x)).buffer
    (plan,) = parsed(pte).execution_plan
    assert list(plan.values[plan.inputs[0]].val.dim_order) == [0, 1]
    torch.testing.assert_close(LoadedMethod(pte)(x.contiguous())[0], body(x))
