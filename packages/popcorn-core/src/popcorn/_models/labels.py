"""The tokens that have a label, which are the only ones that a head has to score."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from popcorn._models.host import HostCopy, is_readable, upload
from popcorn._models.padding import Reads
from popcorn._models.structure import SHORTEST_ROUNDED, distinct_rows, round_up, wanted_first


class Labels:
    """Make it before the layers run, so that the host has its copy when the head needs it."""

    def __init__(self, labels: Any, shift_labels: Tensor | None, ignore: int, on_host: bool = True) -> None:
        self.targets = F.pad(labels[..., 1:], (0, 1), value=ignore) if shift_labels is None else shift_labels
        self._ignore = ignore
        self._rows: Tensor | None = None
        self._labelled = HostCopy(self.targets != ignore) if on_host and is_readable(self.targets) else None

    def reads(self, mask: object) -> Reads:
        """What the head reads of a batch with this padding mask."""
        aligned = isinstance(mask, Tensor) and mask.shape == self.targets.shape
        return self._labelled if aligned and self._labelled is not None else "all"

    def gather(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """The hidden states and targets of the tokens that have a label, and enough others to round up their number."""
        x, targets = hidden.flatten(0, -2), self.targets.reshape(-1).to(hidden.device)
        if self._labelled is None or len(x) != len(targets):
            return x, targets
        labelled = self._labelled.read().flatten()
        if (count := round_up(int(labelled.sum()))) >= len(x):
            if count == len(x) or len(x) < SHORTEST_ROUNDED or not len(x) % 128:
                return x, targets
            return F.pad(x, (0, 0, 0, count - len(x))), F.pad(targets, (0, count - len(x)), value=self._ignore)
        self._rows = upload(wanted_first(labelled, count), x.device)
        return distinct_rows(x, self._rows), targets.index_select(0, self._rows)

    def restore(self, y: Tensor) -> Tensor:
        """A value for each gathered token, in the shape of the targets and with zeros for the others."""
        size = self.targets.numel()
        whole = y[:size] if self._rows is None else y.new_zeros(size).index_copy(0, self._rows, y)
        return whole.view(self.targets.shape)
