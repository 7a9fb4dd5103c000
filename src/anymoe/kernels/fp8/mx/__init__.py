"""MXFP8: e4m3fn with a power-of-two scale for each 32 values of a sum. `Microscaled` describes the layout."""
