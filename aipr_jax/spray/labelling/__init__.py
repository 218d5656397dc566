"""An offline page on which frames are given their labels."""
