"""Looking inside a program: verify, check, profile and explain."""
