"""Scenes with a known truth. They are drawn without the projector, so a test never inverts its own operator."""
