"""A collection's files, and the commits that change them."""
