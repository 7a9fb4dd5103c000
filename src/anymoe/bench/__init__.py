"""Timing operators and tiles on the machine at hand, beside other implementations."""
