"""From a PyTorch model to a graph. ATen ends here."""
