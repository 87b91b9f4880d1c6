"""The flat program, its steps and its file."""
