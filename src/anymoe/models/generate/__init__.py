"""Generating text, for `anymoe generate` and for the server."""
