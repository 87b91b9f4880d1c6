"""Readers of quantised checkpoints. They keep each weight's codes and scales as they are stored."""
