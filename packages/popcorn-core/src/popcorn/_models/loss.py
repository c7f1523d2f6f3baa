"""The loss of a causal language model, without its logits where they can be spared."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from popcorn._models.families import family_of, source_of
from popcorn._models.linear import is_bare_linear
from popcorn._models.logits import PendingLogits, with_pending_logits
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.swap import Swap, Unfit
from popcorn.kernels import cross_entropy, linear_cross_entropy


class _Model:
    """The `self` of the model's own forward, which still slices, adds its other losses and builds the output."""

    def __init__(self, model: Any, fused: bool, softcap: float | None) -> None:
        self._model, self._fused, self._softcap = model, fused, softcap

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty(0) if self._fused else self._model.lm_head(hidden)

    def loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        if type(logits) is not Tensor:  # tensor parallelism has a rule for PyTorch's own loss
            return self._model.loss_function(logits, labels, vocab_size, **kwargs)
        ignore, count = kwargs.get("ignore_index", -100), kwargs.get("num_items_in_batch")
        targets = kwargs.get("shift_labels")
        if targets is None:
            targets = F.pad(labels[..., 1:], (0, 1), value=ignore)
        targets = targets.reshape(-1).to(logits.device)
        reduction: Literal["mean", "sum"] = "mean" if count is None else "sum"
        if self._fused:
            head, x = self._model.lm_head, self.hidden.flatten(0, -2)
            loss = linear_cross_entropy(x, head.weight, targets, head.bias, ignore, 0.0, reduction, self._softcap)
        else:
            loss = cross_entropy(logits.flatten(0, -2), targets, ignore, 0.0, reduction)
        return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)


@dataclass
class Loss(Swap):
    output: type  # the class of what the forward returns
    capped: bool

    def __post_init__(self) -> None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        self.usual_loss, self.pending_output = ForCausalLMLoss, with_pending_logits(self.output)

    @property
    def ops(self) -> tuple[str, ...]:
        return ("linear_cross_entropy", "cross_entropy")

    def forward(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("labels") is None or model.loss_function is not self.usual_loss:
            return self.stock.forward(model, *args, **kwargs)
        head, as_dict = model.lm_head, kwargs.get("return_dict")
        # Evaluation reads the logits anyway, and a tuple cannot put them off.
        fused = torch.is_grad_enabled() and (model.config.return_dict if as_dict is None else as_dict)
        fused = fused and is_bare_linear(head)
        softcap = model.config.final_logit_softcapping if self.capped else None
        proxy: Any = _Model(model, fused, softcap)
        outputs = self.stock.forward(proxy, *args, **kwargs)
        if not fused:
            return outputs
        logits = PendingLogits(proxy.hidden, head.weight, head.bias, softcap)
        return self.pending_output({name: logits if name == "logits" else value for name, value in outputs.items()})


def swap_loss(model: Any, stock: type[Module]) -> Swap:
    capped, probe = family_of(stock) in ("gemma2", "gemma3"), Probe()
    if not source_of(stock).__qualname__.endswith("ForCausalLM.forward"):
        raise Unfit("computes its loss in its own way, unlike the family's text-only model")
    from transformers.modeling_outputs import MoeModelOutputWithPast

    config = copy.deepcopy(model.config)
    config.vocab_size, config.return_dict, config.output_router_logits = 11, True, False
    if capped:
        config.final_logit_softcapping = 1.5
    trunk = Fake(lambda inputs_embeds, **_: MoeModelOutputWithPast(last_hidden_state=inputs_embeds))
    twin = stand_in(model, config=config, vocab_size=11, model=trunk, lm_head=probe.linear(8, 11))
    x, labels = probe.tensor(2, 4, 8), torch.tensor([[3, 0, -100, 10], [7, 7, 1, -100]])
    swap = Loss(stock, type(stock.forward(twin, inputs_embeds=x)), capped)
    if twin.loss_function is not swap.usual_loss:
        raise Unfit("has a loss function of its own")
    for options in ({}, {"num_items_in_batch": 9}, {"shift_labels": labels.flip(1)}, {"return_dict": False}):
        theirs, ours = (run(twin, inputs_embeds=x, labels=labels, **options) for run in (stock.forward, swap.forward))
        if not probe.agree(theirs[:2], ours[:2]):
            raise mismatch("linear_cross_entropy")
    return swap
