"""The callback protocol and the built-in callbacks. They use only what a user's own callback could."""
