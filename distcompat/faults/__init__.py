"""What is known of each backend before any probe: its faults, and how it must be handled."""
