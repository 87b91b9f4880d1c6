"""The graph, and the two expression languages that say what its nodes compute."""
