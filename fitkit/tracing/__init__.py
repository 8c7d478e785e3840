"""Reading, comparing and rewriting jaxprs, the programs that JAX records when it traces a function.

- `jaxpr`: looking inside one. `fingerprint` tells whether two compute the same thing.
- `rewriting`: replacing operations. `precision` uses it for mixed precision, and `cpu` for speed on a CPU.
- `host_eval`: evaluating a schedule with NumPy.
- `eager`: whether steps run as plain Python, for a debugger. `thread_settings` takes JAX's options into our threads.
"""
