"""The binary indexes, which search packed bits by Hamming distance.

Between vectors of zeros and ones, that is the squared distance. So each of the public classes (`indexes`) stands in
front of an ordinary index of such vectors (`bits`), which keeps them packed.
"""
