"""From one frame's counts to its particles and volume, by any method."""
