"""A user's file of rules, for `method: rules`."""

from typing import Annotated

from pydantic import Field

from polymt.config.languages import Language
from polymt.config.section import OneOrMore, Section


class Rule(Section):
    word: OneOrMore
    """The word or phrase that it is about, or several."""
    say: str
    """Its translation, if the rule applies. An empty one leaves the word out."""
    left: OneOrMore = []
    """One of these words, or of these classes' words, must come before it."""
    right: OneOrMore = []
    """The same, after it."""
    within: Annotated[int, Field(gt=0, le=100)] = 2
    """How many words to each side count."""


class Rules(Section):
    source: Language
    """The language that it translates from."""
    target: Language
    """The one that it translates into."""
    dictionary: dict[str, str] = {}
    """Words or phrases, and their translations. The longest match counts, in any letter case."""
    classes: dict[str, OneOrMore] = {}
    """Lists of words, by a name that `left` and `right` can use."""
    rules: list[Rule] = []
    """The first that applies counts. If none does, the dictionary decides; and a word that it lacks is copied."""
