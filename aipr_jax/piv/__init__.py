"""Volumetric PIV, from an experiment file to result files."""
