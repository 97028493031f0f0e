"""Represent kernel binaries as values, and read and write the files that store them."""
