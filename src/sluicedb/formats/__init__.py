"""Read and write other programs' files. Most of these modules load PyArrow, so import them late.

`readers` turns any supported file into batches of rows, through a module for each format. `importing` writes those into
a collection, and `exporting` writes a collection to a file. Readers find their columns with `column_mapping`, and
convert values with `text_cells` and `column_values`.

No value is ever changed in silence: one that could be read in two ways, or could not be stored exactly, is refused with
its place in the file.
"""
