"""What is kept beside the rows of a part, so that an update need not rewrite them: `patches` and `vector_blocks`."""
