"""Sizes that are known only at run time: their bounds, and slices between them."""
