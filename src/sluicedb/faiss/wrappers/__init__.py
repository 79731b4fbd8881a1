"""The wrappers that transform vectors, rescore hits, or spread an index over several."""
