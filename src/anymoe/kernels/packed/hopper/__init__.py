"""The packed GEMM once more, for Hopper alone, in Gluon."""
