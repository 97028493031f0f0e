"""Drive a backend's SDMA copy channels, and run the query that fills their table."""
