"""A filter for each query: `row_tests` applies it to the rows to be scored, and `scan_tags` within a scan."""
