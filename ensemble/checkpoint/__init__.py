"""Checkpoint storage on a disk or in a bucket, independent of models and data. Start at store.py."""
