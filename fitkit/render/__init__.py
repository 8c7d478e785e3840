"""Drawing plain values as HTML, SVG and Matplotlib plots.

- `html`: the cards and tables that notebooks show. `svg` is the small loss chart of their live output.
- `plots`: the Matplotlib figures.
- `axes`: the ranges and ticks of charts.
"""
