"""Quantizing operands to FP8."""
