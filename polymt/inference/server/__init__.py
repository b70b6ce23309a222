"""A server for LibreTranslate's API."""
