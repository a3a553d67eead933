"""Tasks, agents, trajectories and the steps built from them."""
