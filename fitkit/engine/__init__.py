"""Everything between the facades and XLA. It names no concrete callback."""
