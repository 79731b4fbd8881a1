"""The kinds that are built on the IVF and PQ indexes: IVF with a scalar quantizer, and fast scan."""
