"""Benchmarks of gpubuf beside its peers: `python -m bench --help`."""
