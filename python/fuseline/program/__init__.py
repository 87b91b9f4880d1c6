"""The flat program, its memory plan and its file."""
