"""Requests, answers and their wire formats. Nothing here knows the model or the server."""
