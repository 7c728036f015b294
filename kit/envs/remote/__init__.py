"""Environments over the network: the clients, and the server."""
