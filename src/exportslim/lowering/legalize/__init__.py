"""Rewriting each call that no backend takes into calls that the runtime has kernels for."""
