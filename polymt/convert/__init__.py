"""Models to and from transformers and CTranslate2."""
