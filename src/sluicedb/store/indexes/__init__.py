"""The search structures that are stored beside a segment's rows: sketches, postings and partitions."""
