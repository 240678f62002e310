"""`HealthCallback`, and the parts of it that touch the live run."""
