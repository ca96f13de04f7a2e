"""Starting the doctor's child processes, and following them on every rank."""
