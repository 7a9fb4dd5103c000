"""`anymoe.experts`: its interface, its autograd node, and its steps."""
