"""Checkpoints for a user's own `model.fit`."""
