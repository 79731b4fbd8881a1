"""What all GPU kernels share: compiling, launching, tile sizes and memory."""
