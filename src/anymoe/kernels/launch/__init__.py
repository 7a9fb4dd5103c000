"""Plan once, then launch.

A step is a plain function that allocates tensors and calls `launch`. Given real tensors, it does just that. `make_plan`
gives it tensors that hold nothing instead, and writes down what it does as one straight function: the plan.
"""

from anymoe.kernels.launch.plan import can_plan, make_plan
from anymoe.kernels.launch.recording import compile_ahead, launch, setting

__all__ = ["can_plan", "compile_ahead", "launch", "make_plan", "setting"]
