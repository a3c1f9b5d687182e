"""Following the resets of the envs that are recorded."""
