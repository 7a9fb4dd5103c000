"""Timing `anymoe.experts` beside other implementations, on the machine at hand."""
