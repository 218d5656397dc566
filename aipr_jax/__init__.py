"""Volumetric PIV in JAX."""
