"""The grouped products of training and prefill."""
