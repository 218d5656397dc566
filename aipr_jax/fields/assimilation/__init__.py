"""Velocity, vorticity and pressure from tracks, under the incompressible Navier-Stokes equations.

`windows.assimilate` is the entry. Below it, lengths are cells of the fit's own lattice and times are frames.
"""
