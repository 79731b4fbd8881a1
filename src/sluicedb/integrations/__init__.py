"""Adapters for other libraries. `langchain` and `sklearn` each need the extra of that name."""
