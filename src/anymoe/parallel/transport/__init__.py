"""The two ways in which rows reach other ranks, and the choice between them."""
