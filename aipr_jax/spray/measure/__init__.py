"""Penetration, cone angle and area of a spray."""
