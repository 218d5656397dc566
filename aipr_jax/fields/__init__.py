"""From tracks to velocity, vorticity and pressure on a grid, and to statistics."""
