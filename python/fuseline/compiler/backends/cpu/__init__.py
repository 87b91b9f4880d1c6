"""The CPU: generated, vectorised C++."""
