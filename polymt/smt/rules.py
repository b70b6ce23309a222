"""Direct translation: a dictionary, and rules that choose among a word's translations by its neighbours."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from polymt.core.config.stages import Rule, Rules
from polymt.smt.tokens import GLUE, tokens_of

Phrase = tuple[str, ...]


def _plain(tokens: Iterable[str]) -> Phrase:
    return tuple(token.strip(GLUE).casefold() for token in tokens)


class RuleTranslator:
    def __init__(self, rules: Rules) -> None:
        def words_in(names: list[str]) -> list[str]:
            return [word.casefold() for name in names for word in rules.classes.get(name, [name])]

        self._rules: dict[Phrase, list[Rule]] = defaultdict(list)
        for rule in [*rules.rules, *(Rule(word=[word], say=say) for word, say in rules.dictionary.items())]:
            spelt_out = rule.model_copy(update={"left": words_in(rule.left), "right": words_in(rule.right)})
            for word in rule.word:
                self._rules[_plain(tokens_of(word))].append(spelt_out)
        self._longest = max(map(len, self._rules), default=1)

    def _match(self, words: Phrase, start: int) -> tuple[int, str] | None:
        """Where the longest phrase that begins here stops, and its translation."""
        for stop in range(min(start + self._longest, len(words)), start, -1):
            for rule in self._rules.get(words[start:stop], ()):
                left, right = words[max(start - rule.within, 0) : start], words[stop : stop + rule.within]
                if all(
                    not wanted or set(near) & set(wanted) for near, wanted in ((left, rule.left), (right, rule.right))
                ):
                    return stop, rule.say
        return None

    def __call__(self, tokens: Sequence[str]) -> tuple[Sequence[str], float]:
        words, output, start = _plain(tokens), list[str](), 0
        while start < len(words):
            start, translation = self._match(words, start) or (start + 1, tokens[start])
            output += translation.split()
        return output, 0.0
