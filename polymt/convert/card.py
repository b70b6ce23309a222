"""An export's model card."""

import json
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import jinja2

from polymt.core.config.languages import base_language, is_text_to_text
from polymt.data.text.pieces import EOS
from polymt.data.text.template import prompt_for
from polymt.models.io.saved import SavedModel
from polymt.models.weights import count_parameters


def model_card(saved: SavedModel, format_: str, quantization: str, scores: Sequence[dict[str, Any]]) -> str:
    tokenizer, history = saved.tokenizer, saved.history
    tags = {language: tokenizer.pieces()[tokenizer.tags[language]] for language in tokenizer.languages}
    if tokenizer.template.chat:  # it may know any
        tags = {
            code: tags[code] for code in sorted({code for pair in history.supervised for code in pair} or {"en", "de"})
        }
    source = "en" if "en" in tags else next(language for language in tags if not is_text_to_text(language))
    end = tokenizer.pieces()[EOS]
    trained = sorted(to for start, to in history.supervised if start == source)
    target = next((language for language in [*trained, *tags] if language != source), source)
    before, after = (
        [word if word in ("source", "target") else json.dumps(end if word == "end" else word) for word in words]
        for part in tokenizer.template.encoder.split("text")
        for words in [[word for word in part.split() if word != "prompt"]]
    )
    uses_target = "target" in f"{tokenizer.template.encoder} {tokenizer.template.decoder}".split()
    arguments = {"source": tags[source]} if "source" in tokenizer.template.encoder else {}
    arguments |= {"target": tags[target]} if uses_target else {}
    text = (
        f"{prompt_for(source, target)} " if tokenizer.template.uses_prompts else ""
    ) + "Two dogs are playing in the park."
    special = tokenizer.special_tokens(source, target)
    prompt = [special.before_source, special.after_source + special.decoder_prefix]
    templates = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    templates.filters["quoted"] = partial(json.dumps, ensure_ascii=False)
    return templates.from_string(Path(__file__).with_suffix(".md.j2").read_text()).render(
        format=format_,
        quantization=quantization,
        config=saved.config,
        parameters=count_parameters(saved.config),
        base_languages=sorted(set(map(base_language, tags))),
        tags=tags,
        arguments=["text", *arguments],
        uses_tags=bool(arguments),
        mask="" if tokenizer.mask is None else tokenizer.pieces()[tokenizer.mask],
        starts_with_end=tokenizer.template.decoder.startswith("end"),
        forces_tag="target" in tokenizer.template.decoder,
        decoder_prefix=[tokenizer.pieces()[id_] for id_ in tokenizer.special_tokens(source, source).decoder_prefix],
        prompt=[[tokenizer.pieces()[id_] for id_ in ids] for ids in prompt],
        direction=f"{source}-{target}",
        before=before,
        after=after,
        example=[text, *arguments.values()],
        history=history,
        trained={"real": sorted(history.supervised), "back-translated": sorted(history.synthetic)},
        scores=[row for row in scores if row["method"] == "direct"],
    )
