"""What all kernels stand on: structs, launches, and the few primitives of each side."""
