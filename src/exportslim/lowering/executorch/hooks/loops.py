"""Planning the memory of a loop's operands."""

from dataclasses import replace

from executorch.exir import ExecutorchBackendConfig
from torch.fx import GraphModule
from torch.fx.passes.infra.pass_base import PassResult

from exportslim.graph.control_flow import Role, flows_in


def unplan_loop_operands(config: ExecutorchBackendConfig) -> ExecutorchBackendConfig:
    """Plan no memory for a loop's carries and operands, which the body reads where its caller has them.

    The planner gives each a place of its own that nothing fills. For a weight that is a waste, and a
    view of any of them reads that place, so its values are wrong.
    """

    def unplan_then_convert(module: GraphModule) -> PassResult:
        _unplan_operands(module)
        return config.to_out_var_pass(module)

    # The only hook between the pass that describes tensors and the one that places them.
    return replace(config, to_out_var_pass=unplan_then_convert)


def _unplan_operands(module: GraphModule) -> None:
    for flow in flows_in(module):
        for operand in flow.operands if flow.convention.is_loop else ():
            if operand.role is not Role.SLICED:
                operand.inside[0].meta["spec"] = []
        for body in flow.bodies:
            _unplan_operands(body)
