"""Single queries from many callers, in one process and over HTTP: `python -m benchmarks.serving -h`."""
