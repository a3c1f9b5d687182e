"""gpubuf's kernels: arrays in, arrays out.

`gpubuf_kernels.gpu` holds the Triton kernels, and `gpubuf_kernels.twin` their twins, with the same
names, signatures and results. The twins are the CPU path, the path on GPUs without Triton, and the
reference in tests. `types` describes the arguments of both.

Steps are named by ids. With E envs, an env's next step is `id + E`, the env is `id % E`, the row in
a ring of `capacity` rows is `id % capacity`, and -1 is padding.
"""
