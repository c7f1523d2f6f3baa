"""The trunk of a vision-language model, which puts image features among the tokens and calls a stack of layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import Module

from popcorn._models.families import family_of, source_of
from popcorn._models.host import is_readable
from popcorn._models.observers import is_inspected, unwrapped
from popcorn._models.padding import Reads
from popcorn._models.rebinding import Proxy, Redirected
from popcorn._models.stack import Stack
from popcorn._models.swap import Swap, Unfit, swap_of


@dataclass
class Multimodal(Swap):
    """Runs its own code, but tells the stack which outputs will be read."""

    text: str  # the child that is the stack
    makes_masks: bool  # as Gemma 3 does, in which the tokens of an image see each other
    handles_modes: ClassVar[bool] = True

    @property
    def ops(self) -> tuple[str, ...]:
        return ()

    def forward(self, model: Any, *args: Any, popcorn_reads: Reads = None, **kwargs: Any) -> Any:
        stack, mask = getattr(model, self.text), kwargs.get("attention_mask")
        if type(swap_of(unwrapped(stack))) is not Stack:
            return self.stock.forward(model, *args, **kwargs)
        given: dict[str, Any] = {"popcorn_reads": "all" if is_inspected(model) else popcorn_reads}
        if self.makes_masks and len(args) < 2 and not is_inspected(stack):
            if _is_text(kwargs.get("token_type_ids")):
                # A dict counts as masks that are made already. The stack gets the caller's mask in its place.
                given["attention_mask"], kwargs["attention_mask"] = mask, {}
            elif isinstance(mask, Tensor) and mask.ndim == 2:
                given["popcorn_padding"] = mask
        proxy = Proxy(model, **{self.text: Redirected(stack, run=partial(_call, stack, given))})
        return self.stock.forward(proxy, *args, **kwargs)


def _call(stack: Any, given: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
    return stack(*args, **kwargs | given)


def _is_text(token_types: Tensor | None) -> bool:
    return token_types is None or (is_readable(token_types) and not token_types.any())


def swap_multimodal(model: Any, stock: type[Module]) -> Swap:
    family_of(stock)
    text = "language_model" if hasattr(model, "language_model") else "text_model"
    if type(swap_of(unwrapped(getattr(model, text)))) is not Stack:
        raise Unfit("its language model was not replaced")
    return Multimodal(stock, text, "create_masks_for_vision_model" in source_of(stock).__code__.co_names)
