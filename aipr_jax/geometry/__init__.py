"""Grids, cameras, lines of sight and particles."""
