"""The load generator behind `mcpwire bench` and the project's own benchmarks."""
