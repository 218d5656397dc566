"""The ways of training a classifier."""
