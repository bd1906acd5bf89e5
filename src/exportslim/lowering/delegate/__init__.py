"""Handing parts of a program to a backend, by its own delegate or by ExecuTorch's partitioners."""
