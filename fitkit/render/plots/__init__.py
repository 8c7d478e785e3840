"""Drawing with matplotlib, which is imported on first use. The functions take plain arrays and return axes."""
