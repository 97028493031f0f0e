"""Find where two devices disagree on a model."""
