"""Sorts spray images, or any other small set of grey images, into a lab's own classes."""
