"""The reconstruction networks, their weights, and their training."""
