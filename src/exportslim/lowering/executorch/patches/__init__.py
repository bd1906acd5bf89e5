"""Corrections to the program that ExecuTorch emitted. Each names the upstream fault that it mends."""
