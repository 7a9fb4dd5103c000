"""Attention over a paged cache, for generating."""
