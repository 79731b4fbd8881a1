"""Products of sparse matrices with dense vectors and matrices: `csc_matvec` and `SparseMatrix`."""
