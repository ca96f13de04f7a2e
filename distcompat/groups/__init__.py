"""Sets up each new process group (check in, probe, plan, patch), and keeps its state."""
