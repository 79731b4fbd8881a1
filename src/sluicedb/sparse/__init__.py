"""Sparse products, and exact search over sparse vectors and text."""
