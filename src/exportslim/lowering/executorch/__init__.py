"""ExecuTorch's own steps from the edge dialect to a file, with our hooks and patches."""
