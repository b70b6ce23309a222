"""What site generators add to Markdown. CommonMark would take it for prose, and find emphasis or escapes in it."""

import regex

from polymt.inference.documents.html import TEMPLATE_TAG

_WITHIN = r"(?s:.{0,50000}?)"  # bounded, since the end may never come
_BLOCKS = {
    "front matter in TOML": rf"\A\+\+\+ *\n{_WITHIN}\n\+\+\+",
    "front matter in JSON": rf"\A\{{ *\n{_WITHIN}\n\}}",
    "formula in dollars": r"\$\$(?:(?!\$\$|\n\n\n)(?s:.))*+\$\$(?: *\([^()\s]*\))?",
    "formula in brackets": r"\\\[(?:(?!\\[\[\]]|\n\n)(?s:.))*+\\\]",
    "LaTeX environment": rf"\\begin\{{(?<name>\w+\*?)\}}{_WITHIN}\\end\{{\g<name>\}}",
    "Hugo's code": rf"\{{\{{[<%] *(?<name>highlight|code|mermaid|math)\b{_WITHIN}\{{\{{[<%] */ *\g<name> *.\}}\}}",
    "MyST's code": rf"(?<name>:::+) *\{{(?:code|math|literalinclude|toctree|eval-rst){_WITHIN}\n *\g<name>",
    "fence of an admonition": r":::.*",
    "option below it": r"(?<=(?::::|\n *:[\w-]+:)[^\n]*\n *):[\w-]+:.*",
    "MkDocs' contents, snippet and abbreviation": r"\[\[?TOC\]\]?|--8<--.*|\*\[[^\]\n]+\]:.*",
    "attributes, and MyST's label": r"\{:[^{}\n]*\}|\([\w-]+\)=",
    "shortcode or template tag": rf"(?>{TEMPLATE_TAG})",
}
KEPT_BLOCK = regex.compile(rf"(?:{'|'.join(_BLOCKS.values())})[ \t]*(?=\n|\Z)")

_TO_ITS_END = r"[^<>]*+(?<!/)>(?s:.{0,5000}?)</\g<name>>"
_LEFT_TO_COMMONMARK = "(*SKIP)(*FAIL)"
# A group's name is the markup's role. The first that matches counts.
_INLINE = {
    "MyST's role": r"(?<word>\{[a-z:]+\}`[^`]+`)",
    "formula in parentheses": r"(?<word>\\\((?:(?!\\[()]).)*+\\\))",
    "escape or code": rf"(?:\\.|(?<!`)(?<ticks>`++)(?s:.{{1,2000}}?)(?<!`)\g<ticks>(?!`)){_LEFT_TO_COMMONMARK}",
    "code in HTML": rf"(?<word><(?<name>code|kbd|samp|tt|var|math|svg)\b{_TO_ITS_END})",
    "element that is kept": rf"""(?<word><(?<name>\w+)\s[^<>]*?(?:translate=["']?no|notranslate){_TO_ITS_END})""",
    "shortcode or template tag": TEMPLATE_TAG,
    "any other tag": rf"<[a-zA-Z/][^<>]*>{_LEFT_TO_COMMONMARK}",
    "task's box, or alert": r"(?<wall>\A\[[ xX]\] |\A\[![A-Za-z]+\][+-]?\n?)",
    "heading's id": r"(?<wall>\s?\{[#:.][^{}\n]*\}\Z)",
    "formula in dollars": r"(?<word>\$\$[^$]+\$\$|(?<![\w$])\$[^\s${](?:[^$]{0,500}[^\s$])?\$(?!\d))",
    "wiki's link": r"(?<word>\[\[[^\[\]\n]+\]\])",
    "bare address": r"""(?<word>(?:https?://|www\.)(?:[^\s<>\[\]()`]|\([^\s<>()]*\))+(?<![.,;:!?*~_'"]))""",
    "footnote, or citation": r"(?<aside>\[\^[\w-]+\]|\[@[^\[\]]+\])",
    "emoji's name": r"(?<aside>(?<!\S):[a-z][a-z\d_+-]{1,40}:)",
    "attributes of a link or of code": r"(?<aside>(?<=[)\]`])\{[#:. ][^{}\n]*\})",
}
KEPT_INLINE = regex.compile("|".join(_INLINE.values()))

# Of an admonition or a tab. It is prose within a line that is none.
TITLE = regex.compile(
    r"(?:!!!|\?\?\?\+?|===)[^\"\n]*\"(?<title>[^\"\n]+)\"|:::+ ?\{?(?:note|tip|info|warning|danger|caution|details|"
    r"important|admonition)\}?(?:\[(?<title>[^\[\]\n]+)\]| +(?<title>[^\s{][^{\n]*))"
)
