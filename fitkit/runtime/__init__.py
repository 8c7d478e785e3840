"""Checking, compiling and running steps on the devices."""
