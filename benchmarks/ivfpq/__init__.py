"""IVF-PQ beside its peers, and beside exact search."""
