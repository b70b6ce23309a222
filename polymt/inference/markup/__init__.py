"""Translating text with inline markup and glossary terms, which are guaranteed after the search, for any model.

A variable such as {name} is shown to the model as a placeholder such as X1. If the model does not copy that, the
sentence is translated without it. It is then put in, as tags and terms always are, where the model's attention says
it belongs.
"""
