"""gpubuf against the loaders that people train with. docs/loader-benchmarks.md has the method."""
