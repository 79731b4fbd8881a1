"""Approximate search: k-means, product quantisation and inverted lists."""
