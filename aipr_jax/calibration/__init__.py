"""Cameras from measurements."""
