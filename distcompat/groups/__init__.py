"""What happens to each new group (check in, probe, plan, patch), and what is kept about it."""
