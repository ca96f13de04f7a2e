"""What the doctor checks, and the findings that it draws from the results."""
