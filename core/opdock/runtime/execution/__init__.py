"""The executable, the commands that it is made of, and the cache of prepared calls."""
