"""Filters and estimates on 2D images."""
