"""Stand-ins for a model, by which a test sees what a format takes for prose."""

from pathlib import Path

from polymt.inference.documents import Job, format_of, translate_document


def in_capitals(segments):
    """A count is shown as the number that the model would see."""
    return [
        [part.upper() if isinstance(part, str) else part for part in segment]
        + [f" ({part.example})" for part in segment if not isinstance(part, str) and part.example]
        for segment in segments
    ]


def converted(name, text, to="de", translate_all=in_capitals, earlier=None, source="en"):
    job, earlier = Job(name, source, to, translate_all), earlier and ("earlier", earlier.encode())
    return translate_document(text.encode(), format_of(Path(name)), job, earlier=earlier).decode()


def writing(text):
    """It writes that in place of each run of text."""
    return lambda segments: [
        [part.replace(part.strip(), text) if isinstance(part, str) and part.strip() else part for part in segment]
        for segment in segments
    ]
