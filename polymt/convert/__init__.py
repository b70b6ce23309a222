"""Models to and from transformers and CTranslate2."""

from importlib.util import find_spec

from polymt.errors import PolymtError


def require(package: str) -> None:
    if find_spec(package) is None:
        raise PolymtError(f"this needs {package}. Install it with: pip install 'polymt[export]'")
