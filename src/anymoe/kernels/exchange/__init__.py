"""The all-to-all of the peer transport."""
