"""Core ML, which runs on the CPU, the GPU and the Neural Engine of Apple's devices."""
