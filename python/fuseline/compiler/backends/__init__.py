"""One C-like renderer, and for each target its dialect, its tiling and its choice of templates."""
