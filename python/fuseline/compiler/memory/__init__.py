"""Which memory each value lives in, and which steps may run side by side."""
