"""The commands that work through a recording, and the scheduler that they share."""
