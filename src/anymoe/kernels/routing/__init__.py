"""Choosing experts, and moving rows between token order and expert order."""
