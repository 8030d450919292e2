"""Attention: `op: attention`, and the same within models."""
