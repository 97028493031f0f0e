"""Define host kernels, and the ext info that travels with their launches."""
