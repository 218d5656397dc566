"""Particles from images whose spots stand apart: blobs are matched across cameras, and each match is given odds."""
