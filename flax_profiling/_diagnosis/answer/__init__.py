"""What to do about a job, worked out from its summary."""
