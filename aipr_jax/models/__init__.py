"""Flax modules and their inference."""
