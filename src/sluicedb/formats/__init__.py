"""Read and write other programs' files. Most of these modules load PyArrow, so import them late."""
