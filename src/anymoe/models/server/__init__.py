"""`anymoe serve`."""
