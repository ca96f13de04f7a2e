"""The doctor on XLA, whose ranks are replicas and whose calls are compiled."""
