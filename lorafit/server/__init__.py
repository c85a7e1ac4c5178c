"""A server for the Tinker SDK, on the public Engine."""
