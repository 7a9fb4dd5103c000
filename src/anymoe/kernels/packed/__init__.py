"""Products with weights in FP4 or FP8."""
