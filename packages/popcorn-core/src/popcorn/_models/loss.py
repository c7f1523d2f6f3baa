"""The loss of a causal language model, without its logits where they can be spared."""

import copy
import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module

from popcorn._compat import children_of, descendants
from popcorn._models.families import FAMILIES, HEADS, Family, family_of, setting, source_of
from popcorn._models.generation.loop import sample_loop
from popcorn._models.keywords import are_known, returns_dict
from popcorn._models.labels import Labels
from popcorn._models.linear import product_dtype
from popcorn._models.logits import with_pending_logits
from popcorn._models.observers import is_inspected
from popcorn._models.padding import Reads
from popcorn._models.probe import Fake, Probe, mismatch, stand_in
from popcorn._models.rebinding import Proxy, Redirected
from popcorn._models.sharded_head import is_linear_head, through_head
from popcorn._models.stack import Stack
from popcorn._models.swap import Swap, Unfit, swap_of
from popcorn._sharding.detection import is_dtensor, is_pending
from popcorn.kernels import cross_entropy, linear_cross_entropy

_MARKERS = ("position_ids", "cu_seq_lens_q", "seq_idx")  # of documents; not every head hands them on


def reading(model: Any, trunk: Module, reads: Reads) -> dict[str, Any]:
    """The keyword that tells a patched stack of layers in the trunk which of its outputs the head will read."""
    inside = [trunk] if "layers" in children_of(trunk) else descendants([trunk])  # it may have been wrapped
    if not any(type(swap_of(module)) is Stack for module in inside):
        return {}
    return {"popcorn_reads": "all" if is_inspected(model.lm_head) else reads}


class _Model(Proxy):
    """The `self` of the model's own forward. It tells the stack of layers which outputs will be read."""

    def __init__(self, model: Any, family: Family, kwargs: dict[str, Any], reads: Reads) -> None:
        trunk = getattr(model, family.trunk)
        if given := reading(model, trunk, reads):
            given |= {name: kwargs[name] for name in _MARKERS if name in kwargs}
        super().__init__(model, **{family.trunk: Redirected(trunk, run=partial(trunk, **given))})


class _ModelWithLoss(_Model):
    """The model's own forward still slices, adds its other losses and builds the output."""

    def __init__(self, model: Any, family: Family, kwargs: dict[str, Any], fused: bool, softcap: float | None) -> None:
        self._model, self._scale = model, family.logit_scale(model)
        self._fused, self._softcap, self._ignore = fused, softcap, kwargs.get("ignore_index", -100)
        mask, keep = kwargs.get("attention_mask"), kwargs.get("logits_to_keep", 0)
        self._labels = Labels(kwargs["labels"], kwargs.get("shift_labels"), self._ignore, fused or mask is not None)
        super().__init__(model, family, kwargs, self._labels.reads(mask) if isinstance(keep, int) else "all")

    @property
    def lm_head(self) -> Any:
        return Redirected(self._model.lm_head, run=self._note_input) if self._fused else self._model.lm_head

    def _note_input(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden if self._scale == 1 else hidden * self._scale
        return hidden.new_empty(0, dtype=product_dtype(hidden))

    def loss_function(self, logits: Tensor, labels: Tensor, vocab_size: int, **kwargs: Any) -> Tensor:
        if type(logits) is not Tensor and not (is_dtensor(logits) or is_pending(logits)):
            return self._model.loss_function(logits, labels, vocab_size, **kwargs)
        count = kwargs.get("num_items_in_batch")
        reduction: Literal["mean", "sum"] = "mean" if count is None else "sum"
        if self._fused:
            loss_of = partial(self._fused_loss, reduction)
            loss, self.logits = through_head(self._model.lm_head, self.hidden, loss_of, self._softcap)
        else:
            targets = self._labels.targets.reshape(-1).to(logits.device)
            loss = cross_entropy(logits.flatten(0, -2), targets, self._ignore, 0.0, reduction)
        return loss if count is None else loss / (count.to(loss.device) if isinstance(count, Tensor) else count)

    def _fused_loss(self, reduction: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, targets = self._labels.gather(hidden)
        x = x.to(product_dtype(x))  # as autocast would, so that the call meets the records of its real dtype
        return linear_cross_entropy(x, weight, targets, bias, self._ignore, 0.0, reduction, self._softcap)


@dataclass
class Loss(Swap):
    output: type  # the class of what the forward returns
    family: Family
    generates: bool = True  # in the fast loop

    def __post_init__(self) -> None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        super().__post_init__()
        self.usual_loss, self.pending_output = ForCausalLMLoss, with_pending_logits(self.output)
        self.parameters = tuple(inspect.signature(source_of(self.stock)).parameters)[1:]
        self.labels_at = self.parameters.index("labels")

    @property
    def ops(self) -> tuple[str, ...]:
        return ("linear_cross_entropy", "cross_entropy")

    def sample(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.generates:
            return super().sample(model, *args, **kwargs)
        return sample_loop(super().sample, model, *args, **kwargs)

    def forward(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        proxy: Any
        if kwargs.get("labels") is None and len(args) <= self.labels_at:
            keep = kwargs.get("logits_to_keep", 0)
            proxy = _Model(
                model, self.family, kwargs, "all" if isinstance(keep, Tensor) else "last" if keep == 1 else None
            )
            return self.stock.forward(proxy, *args, **kwargs)
        known = model.loss_function is self.usual_loss and not setting(model, self.family.logits_loss, 0)
        if len(args) > self.labels_at or not known or not are_known(kwargs, self.parameters):
            proxy = _Model(model, self.family, kwargs, "all")
            return self.stock.forward(proxy, *args, **kwargs)
        head = model.lm_head
        # Evaluation reads the logits anyway, and a tuple cannot put them off.
        fused = torch.is_grad_enabled() and returns_dict(model, kwargs)
        fused = fused and is_linear_head(head) and (head.bias is None or self.family.logit_scale(model) == 1)
        text = setting(model.config, "text_config", model.config)
        softcap = getattr(text, "final_logit_softcapping", None) if self.family.capped_logits else None
        proxy = _ModelWithLoss(
            model, self.family, dict(zip(self.parameters, args, strict=False)) | kwargs, fused, softcap
        )
        outputs = self.stock.forward(proxy, *args, **kwargs)
        if not fused:
            return outputs
        logits = proxy.logits
        logits.dtype = outputs.logits.dtype  # some families widen them
        return self.pending_output({name: logits if name == "logits" else value for name, value in outputs.items()})


class _Outputs(tuple[Tensor]):
    """Stands for the outputs of any trunk. It has the last hidden state, and None for every other field."""

    def __getattr__(self, name: str) -> Any:
        return self[0] if name == "last_hidden_state" else None


def swap_loss(model: Any, stock: type[Module]) -> Swap:
    family, probe = family_of(stock, FAMILIES | HEADS), Probe()
    if not {family.trunk, "lm_head"} <= children_of(model).keys():
        raise Unfit("computes its loss in its own way, unlike the family's text-only model")
    config = copy.deepcopy(model.config)
    config.get_text_config().vocab_size, config.return_dict, config.output_router_logits = 11, True, False
    config.get_text_config().output_router_logits = False
    trunk = Fake(lambda *_, inputs_embeds, **__: _Outputs([inputs_embeds]))
    vars(trunk).update(
        {name: x for name, x in vars(getattr(model, family.trunk)).items() if isinstance(x, float | int)}
    )
    head = probe.linear(8, 11, bias=family.logit_scale(model) == 1)
    twin = stand_in(model, config=config, vocab_size=11, lm_head=head, **{family.trunk: trunk})
    x, labels = probe.tensor(2, 4, 8), torch.tensor([[3, 0, -100, 10], [7, 7, 1, -100]])
    config.get_text_config().final_logit_softcapping = None
    outputs = stock.forward(twin, inputs_embeds=x)
    config.get_text_config().final_logit_softcapping = 1.5
    capped = not torch.equal(outputs.logits, stock.forward(twin, inputs_embeds=x).logits)
    swap = Loss(stock, type(outputs), replace(family, capped_logits=capped))
    if twin.loss_function is not swap.usual_loss:
        raise Unfit("has a loss function of its own")
    for options in ({}, {"num_items_in_batch": 9}, {"shift_labels": labels.flip(1)}, {"return_dict": False}):
        theirs, ours = (run(twin, inputs_embeds=x, labels=labels, **options) for run in (stock.forward, swap.forward))
        if not probe.agree(theirs[:2], ours[:2]):
            raise mismatch("linear_cross_entropy")
    return swap
