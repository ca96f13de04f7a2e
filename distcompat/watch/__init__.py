"""The watch: are the ranks in step? It records each rank's calls, and explains a hang."""
