"""The worker processes, and the client that calls them."""
