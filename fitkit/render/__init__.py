"""Drawing plain values as HTML, SVG and Matplotlib plots."""
