"""A training loop that knows nothing of what it trains."""
