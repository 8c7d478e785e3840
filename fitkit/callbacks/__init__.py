"""The callback protocol and the built-in callbacks, which use only what a user's could."""
