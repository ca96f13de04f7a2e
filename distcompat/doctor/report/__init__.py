"""The doctor's report: its data, its saved form, and the ways to print it."""
