"""Tools for measuring lowbeam."""
