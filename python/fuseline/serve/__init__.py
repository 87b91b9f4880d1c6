"""`fuseline serve`: a model behind OpenAI's protocol. docs/serving.md describes it."""
