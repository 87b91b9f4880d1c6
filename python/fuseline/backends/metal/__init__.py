"""Metal: generated loops in the Metal Shading Language."""
