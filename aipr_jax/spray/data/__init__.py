"""Frames, their labels, and splits that keep recordings whole."""
