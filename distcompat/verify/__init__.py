"""Checks the results of a running job's collectives. docs/verify.md describes the method."""
