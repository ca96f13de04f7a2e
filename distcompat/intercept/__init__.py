"""What is put in the place of torch's methods and kernels, and the ledger that undoes it."""
