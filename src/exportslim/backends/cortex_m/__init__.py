"""Arm's Cortex-M processors, on which ExecuTorch calls the int8 kernels of CMSIS-NN."""
