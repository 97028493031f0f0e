"""Streams, events, notifies and graphs, as users see them."""
