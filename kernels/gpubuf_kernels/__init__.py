"""gpubuf's kernels. Each is written twice: in Triton for CUDA, and as a Numba loop for the CPU.

A module `x` describes kernels as *structs*: named tuples of the tensors and settings that stay the
same from call to call. `x_gpu` holds their Triton code and `x_twin` their twins. `core.launch_gpu`
and `core.launch_twin` prepare a struct once. What they return is called with a few *words*: the
counts and addresses of one call, which the struct's docstring lists.

Steps are named by ids. With E envs, an env's next step is `id + E`, the env is `id % E`, and the
row in a ring of `capacity` rows is `id % capacity`.
"""
