"""Launch settings from tables that `popcorn bench tune` measured, so that no call waits for tuning."""

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from popcorn._files import written_whole

Key = tuple[Any, ...]
Setting = TypeVar("Setting", bound=tuple[Any, ...])
Table = dict[str, list[list[list[Any]]]]  # pairs of a key and its setting, by tunable

TABLES = Path(__file__).parents[1] / "impls" / "tuning"


@functools.cache
def tables() -> dict[str, Table]:
    return {path.stem: json.loads(path.read_text()) for path in sorted(TABLES.glob("*.json"))}


def write(path: Path, table: Table) -> None:
    """An entry on each line, so that a change can be reviewed."""
    blocks = [f' "{name}": [\n  ' + ",\n  ".join(map(json.dumps, pairs)) + "\n ]" for name, pairs in table.items()]
    with written_whole(path) as file:
        file.write(("{\n" + ",\n".join(blocks) + "\n}\n").encode())


def _name(module: str, function: str) -> str:
    return f"{module.removeprefix('popcorn.impls.')}.{function}"


def tuned_settings(module: str, function: str) -> dict[str, list[list[list[Any]]]]:
    """One tunable's entries for each architecture."""
    name = _name(module, function)
    return {arch: table[name] for arch, table in tables().items() if name in table}


def architecture(device: int) -> str:
    return "cpu" if device < 0 else "sm_{}{}".format(*torch.cuda.get_device_capability(device))


def _best(choices: Sequence[Setting], entries: Sequence[Sequence[Any]], key: Key) -> Setting:
    best = next((tuple(setting) for known, setting in entries if tuple(known) == key), None)
    return next((choice for choice in choices if choice == best), choices[0])


class tunable(Generic[Setting]):
    """Decorates a function from a key to the settings that are worth trying, of which the first suits any GPU.

    The result is called with a device's index and the key, and gives the measured best or else the first. Keys and
    settings are flat tuples of integers and booleans. A key holds nothing that varies with the batch or the sequence,
    or a new length would compile again.
    """

    fingerprinted = _best  # editing it stales every tuned kernel's records
    override: Callable[["tunable[Any]", Key], Any] | None = None  # the tuner's; None keeps the usual setting

    def __init__(self, choices: Callable[..., Sequence[Setting]]) -> None:
        self.choices = choices
        self.name = _name(choices.__module__, choices.__name__)
        self._chosen: dict[Key, Setting] = {}

    def __call__(self, device: int, *key: Any) -> Setting:
        if tunable.override and (forced := tunable.override(self, key)):
            return forced
        if (setting := self._chosen.get((device, key))) is None:
            setting = self._chosen[device, key] = self._choose(architecture(device), key)
        return setting

    def _choose(self, arch: str, key: Key) -> Setting:
        return _best(self.choices(*key), tables().get(arch, {}).get(self.name, ()), key)
