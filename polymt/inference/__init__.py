"""Translating with a model: search, the backends around it, documents and the server."""
