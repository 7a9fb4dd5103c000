"""The experts' whole forward pass for few tokens."""
