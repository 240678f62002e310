"""The built-in callbacks. None imports another."""
