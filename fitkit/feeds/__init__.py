"""Turning a data set into blocks of batches, on the device or read ahead on the host."""
