"""Low-rank adapters. Rows times one factor give a few columns; times the other, those join a main product's sum."""
