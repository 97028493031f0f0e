"""The order in which submissions run, and what a failure, a race or an interrupt does to it."""
