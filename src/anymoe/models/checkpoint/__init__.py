"""`anymoe.load`: from a checkpoint's files to a patched model."""
