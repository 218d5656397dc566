"""Reconstruction: projection, MLOS, MART, peaks and scores."""
