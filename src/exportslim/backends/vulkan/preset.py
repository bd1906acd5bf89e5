"""The ``vulkan`` target."""

import functools

import torch

from exportslim.backends.forms import Rewriter, ranks
from exportslim.backends.quantization import Quantization
from exportslim.backends.target import Target, is_from
from exportslim.backends.vulkan import partitioner
from exportslim.backends.vulkan.cost import quantized_cost, vulkan_cost
from exportslim.backends.vulkan.forms import forms_of
from exportslim.backends.vulkan.reshapes import with_reshapes_shielded
from exportslim.backends.vulkan.updates import select_updates
from exportslim.backends.vulkan.weights import with_quantized_weights_as_buffers
from exportslim.driver.context import Context


def _rewrite_refused_calls(context: Context) -> None:
    rewriter = Rewriter(context, partitioner.takes, forms_of)
    select_updates(context, rewriter)
    rewriter.run()


VULKAN = Target(
    "vulkan",
    vulkan_cost,
    max_rank=ranks.RANK,
    moves_quantized=False,
    passes={"forms": _rewrite_refused_calls},
    partitioners=partitioner.partitioners,
    owns=functools.partial(is_from, "executorch.backends.vulkan"),
    before_partitioning=(with_reshapes_shielded, with_quantized_weights_as_buffers),
    after_partitioning=(partitioner.leave_state_outside,),
    takes_control_flow=False,
    runs_on_host=False,
    quantization=Quantization(quantized_cost, frozenset({"add"}), lookups=()),
    # The backend finds a linear layer again by the transpose of its weight, which folding would remove.
    keeps=(torch.ops.aten.linear.default,),
    needs_contiguous=lambda program: True,
    leftovers_to="xnnpack",
)
