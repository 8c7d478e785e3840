"""Time series: reading one from an array or a frame, checking its time stamps, and cutting it into windows."""
