"""A backend's copy channels, and the query that fills their table."""
