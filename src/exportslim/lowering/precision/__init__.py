"""Programs in 16-bit floats: float32 arithmetic, with the weights left as small as they were."""
