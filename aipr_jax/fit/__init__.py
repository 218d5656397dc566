"""The particle fit: all particles are moved at once until their spots add up to the images."""
