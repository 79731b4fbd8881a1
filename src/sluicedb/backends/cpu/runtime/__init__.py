"""What all CPU kernels share: the instruction set and scratch memory."""
