"""Calling the rules' functions directly, on real tensors."""

from exportslim.lowering.legalize.rules.registry import RULES


def functions_of(*kinds):
    return {name: rule.function for name, rules in RULES.items() for rule in rules if rule.kind in kinds}
