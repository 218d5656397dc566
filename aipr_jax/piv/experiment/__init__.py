"""An experiment file, and the cameras, volume and frames that it points to."""
