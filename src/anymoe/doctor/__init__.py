"""`anymoe doctor`: what this machine and this job can run, and what to do about what they cannot."""
