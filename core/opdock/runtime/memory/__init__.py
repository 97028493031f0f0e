"""Device memory: who holds it, the pool that it comes from, and the host's way in and out."""
