"""The only package that knows a model library: it turns a user's module into arrays and back."""
