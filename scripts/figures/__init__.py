"""Measures the tables of docs/performance.md again, and draws the chart. See `python -m scripts.figures --help`."""
