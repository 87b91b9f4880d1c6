"""Metal: loops and templates in the Metal Shading Language."""
