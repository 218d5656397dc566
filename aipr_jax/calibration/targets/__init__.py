"""Photographs of calibration targets, turned into markers."""
