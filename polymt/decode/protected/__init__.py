"""Translating text with marks and glossary terms, which are guaranteed after the search, for any model.

A placeholder is shown to the model as a stand-in such as X1. If the model does not copy that, the sentence is
translated without it. It is then put in, as tags and terms always are, where the model's attention says it belongs.
"""
