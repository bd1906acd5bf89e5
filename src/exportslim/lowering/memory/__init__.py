"""Lowering the peak of planned memory."""
