"""Symbolic sizes, the guards on them, and the function that computes them for a run."""
