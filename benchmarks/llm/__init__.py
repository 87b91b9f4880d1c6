"""Times text generation: `python -m benchmarks.llm --help`."""
