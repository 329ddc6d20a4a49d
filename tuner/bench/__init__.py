"""Config in, measurement out."""
