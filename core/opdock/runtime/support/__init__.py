"""Helpers that know nothing of devices: interrupts, weak references, call sites and failures."""
