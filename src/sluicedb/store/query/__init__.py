"""Filters, searches and their results."""
