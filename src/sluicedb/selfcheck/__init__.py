"""Checks of a backend's kernels against NumPy, for first use on untried hardware and for `sluicedb doctor`."""
