"""From a sequence of frames to particle tracks."""
