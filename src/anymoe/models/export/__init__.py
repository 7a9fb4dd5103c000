"""Writes models in the layouts that other tools read."""
