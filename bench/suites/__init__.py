"""One module for each suite. Each has `run(harness, report)`."""
