"""The runner, and the loops, hooks, checks and optimizers that it uses."""
