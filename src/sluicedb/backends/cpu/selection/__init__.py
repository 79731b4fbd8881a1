"""Top-k and argmax on the CPU."""
