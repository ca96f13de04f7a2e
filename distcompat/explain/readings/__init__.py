"""What the lines of many ranks show together, which no one of them does."""
