"""Top-k, argmax and sorting on a GPU."""
