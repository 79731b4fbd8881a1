"""Top-k and argmax on the GPU, and the selection among keys that the search kernels share."""
