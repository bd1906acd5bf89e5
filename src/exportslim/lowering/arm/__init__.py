"""Lowering to Arm's TOSA and Ethos-U backends."""
