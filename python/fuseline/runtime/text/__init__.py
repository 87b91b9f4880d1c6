"""Between text and token ids. It needs `tokenizers` and Jinja, and llguidance for a grammar."""
