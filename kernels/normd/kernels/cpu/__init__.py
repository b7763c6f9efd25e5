"""The CPU back end: Numba, with explicit vectors."""
