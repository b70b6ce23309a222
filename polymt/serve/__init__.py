"""`polymt serve`: LibreTranslate's API, over one model."""
