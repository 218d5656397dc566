"""From two volumes, or two sets of particles, to the displacement between them."""
