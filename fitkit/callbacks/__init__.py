"""The callback protocol and the built-in callbacks. Those that need more than a user's ask `run._engine`."""
