"""Faster equivalents of the operations that XLA's CPU back end runs slowly.

- `rewrite`: the entry point, which applies the rules to a jaxpr.
- `convolution` and `pooling`: the rules. `windows` has the strided slices from which they are built.
- `casts` and `channel_sums`: rules that pay off only beside those.
"""
