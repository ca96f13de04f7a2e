"""The public functions, which ``distcompat`` imports from here when each is first used."""
