"""Find or compile the graph for a run's inputs, and execute it on a stream and in an arena."""
