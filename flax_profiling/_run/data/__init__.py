"""The batches, and their place after a restart."""
