"""Drawing with Matplotlib, which is imported on first use.

Each `plot_*` function takes the user's axes (or None, for a new figure) and plain arrays. It returns the axes.
"""
