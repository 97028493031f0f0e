"""Define the kernel language: what a kernel is given, what it may call, and how its code is read."""
