"""Destinations for scalars."""
