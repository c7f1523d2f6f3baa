"""The parts of `transformers` whose structure is known. A probe cannot show what an unknown forward never tries."""

import inspect
import re
import sys
from typing import Any

from packaging.version import Version
from torch.nn import Module

from popcorn._models.swap import Unfit

FAMILIES = ("gemma2", "gemma3", "llama", "mistral", "mixtral", "phi3", "qwen2", "qwen3", "qwen3_moe", "qwen3_next")
_OLDEST, _NEWEST = (5, 17), (5, 27)


def source_of(cls: type[Module]) -> Any:
    """The forward as it was written, under its decorators."""
    return inspect.unwrap(cls.forward)


def family_of(cls: type[Module]) -> str:
    """The family whose file defines this class's forward."""
    home = getattr(source_of(cls), "__globals__", {}).get("__name__", "")
    found = re.fullmatch(r"transformers\.models\.(\w+)\.modeling_\1", home)
    if not found or found[1] not in FAMILIES:
        raise Unfit(f"its forward comes from {home or 'elsewhere'}, which is not a supported family")
    version = sys.modules["transformers"].__version__
    if not _OLDEST <= Version(version).release[:2] <= _NEWEST:
        raise Unfit("needs transformers {}.{} to {}.{}, not {}".format(*_OLDEST, *_NEWEST, version))
    return found[1]


def asks_for(output: str, module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call wants this extra output. A 0 selects the first layer's."""
    choice = kwargs.get(output)
    choice = getattr(module.config, output, None) if choice is None else choice
    return choice is not None and choice is not False
