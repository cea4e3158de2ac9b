"""Benchmarks of mcpwire beside its peers. `scripts/bench --help` shows how to run them."""
