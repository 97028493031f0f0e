"""Dumps and profiles of the work that runs."""
