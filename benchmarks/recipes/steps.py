"""A variant's training step or call of `generate`."""

import itertools
import math
import sys
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import pad

import popcorn
from recipes.building import draw_weights, recipe_model
from recipes.catalog import Model
from recipes.job import Draw, Job

Inputs = dict[str, Any]

_IGNORED = -100
_BUCKETS = 251  # a prime, so that no row or column of a weight falls into one sum


class Step:
    """A variant's model, which holds no weights between `release` and `draw_weights`."""

    def __init__(self, job: Job, shape: Model) -> None:
        self.job, self.shape, self.device = job, shape, torch.device(job.options.device)
        self._models, whole = self._build()
        self.model = self._models[0]
        self.model.train(not job.recipe.generates)
        precision = ("fp8_all" if job.options.tiny else "fp8") if job.has("fp8") else None
        self.report = (
            str(popcorn.patch(whole, skip=job.options.skip, precision=precision)) if job.has("popcorn") else None
        )
        weights = [weight for model in self._models for weight in model.parameters() if weight.ndim > 1]
        self._storages = [(storage, storage.nbytes()) for storage in map(torch.Tensor.untyped_storage, weights)]

    def _build(self) -> tuple[list[Any], Any]:
        """The models, of which the first is trained, and what a user would patch."""
        model = recipe_model(self.job, self.shape)
        return [model], model

    def release(self) -> None:
        self.model.zero_grad()
        for storage, _ in self._storages:
            storage.resize_(0)

    def draw_weights(self) -> None:
        for storage, size in self._storages:
            if not storage.nbytes():
                storage.resize_(size)
        for model in self._models:
            draw_weights(model, self.job.options.seed)

    def _tokens(self, draw: Draw, rows: int, width: int) -> torch.Tensor:
        """Their frequencies follow Zipf's law, as a text's do."""
        uniform = torch.rand(rows, width, generator=torch.Generator().manual_seed(draw.seed), dtype=torch.float64)
        return (self.shape.vocab**uniform).long() - 1


class Training(Step):
    def __init__(self, job: Job, shape: Model) -> None:
        super().__init__(job, shape)
        if job.has("compile"):
            self._compile()
        self._weights = [weight for weight in self.model.parameters() if weight.requires_grad]
        self._optimizer = torch.optim.AdamW(self._weights, 1e-5, fused=True)
        # A scale that a run would have settled below, so that no step is skipped.
        self._scaler = torch.amp.GradScaler(self.device.type, 2**13, enabled=job.recipe.autocast == "float16")

    def release(self) -> None:
        super().release()
        self._optimizer.state.clear()

    def _compile(self) -> None:
        if self.shape.family == "qwen3_5_text":  # its loop over chunks would be unrolled anew for each length
            module = sys.modules["transformers.models.qwen3_5.modeling_qwen3_5"]
            module.torch_chunk_gated_delta_rule = torch.compiler.disable(module.torch_chunk_gated_delta_rule)
        for model in self._models:
            base = model.get_base_model() if self.job.recipe.lora else model
            for layer in base.model.layers:
                layer.compile(backend=self.job.options.compiler)
            if not self.job.has("liger", "popcorn"):  # which fuse the loss themselves
                base.loss_function = torch.compile(base.loss_function, backend=self.job.options.compiler)

    def inputs(self, draw: Draw) -> Inputs:
        layout, lengths = self.job.layout, draw.lengths
        rows = (sum(lengths),) if self.job.recipe.layout == "packed" else lengths
        tokens = self._tokens(draw, len(rows), max(rows))
        if self.job.has("flat"):
            tokens, rows = torch.cat([row[:n] for row, n in zip(tokens, rows, strict=True)])[None], (sum(rows),)
        width = self.job.padded_width(max(rows))
        real = torch.arange(width) < torch.tensor(rows)[:, None]
        tokens = pad(tokens, (0, width - max(rows))) * real
        # Rows of one length need no mask when they are padded further: no real token looks ahead.
        inputs: Inputs = {"input_ids": tokens, "labels": tokens.masked_fill(~real, _IGNORED)}
        if layout == "padded":
            inputs["attention_mask"] = real.long()
        if layout == "packed":
            lengths = (*lengths, width - rows[0]) if width > rows[0] else lengths
            inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
            inputs["labels"][inputs["position_ids"] == 0] = _IGNORED
            if self.job.has("unsloth"):
                inputs["packed_seq_lengths"] = torch.tensor(lengths, dtype=torch.int32)
            if self.job.has("flash", "varlen"):
                offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
                inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
                inputs |= dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))
        if self.job.has("liger"):  # four chunks of logits; by default there are up to 200, which halves its speed
            inputs["chunk_mem_const"] = math.ceil(self.shape.vocab / self.shape.hidden / 4)
        return {name: x.to(self.device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}

    def backward(self, inputs: Inputs, head: bool = True) -> torch.Tensor:
        """Without `head`, the layers run as usual, but the loss is a mean of logits."""
        if self.job.has("flex") and self.job.layout == "packed":
            inputs = inputs | {"attention_mask": _document_mask(inputs["position_ids"])}
        autocast = self.job.recipe.autocast or ("bfloat16" if self.job.has("unsloth") else None)  # as in its trainer
        with torch.autocast(self.device.type, getattr(torch, autocast or "bfloat16"), enabled=bool(autocast)):
            if head:
                loss = self.model(**inputs).loss
            else:
                # Asked for the last position, which may be a pad, Popcorn would not drop pads as it does in training.
                kept = 0 if self.job.has("popcorn") and not self.job.has("compile") else 1
                loss = self.model(**inputs | {"labels": None, "logits_to_keep": kept}).logits.float().mean()
        self._scaler.scale(loss).backward()
        return loss.detach()

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        loss = self.backward(inputs)
        self._update()
        return loss

    def first(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        """A step that also folds all the gradients into a few sums, by which variants are compared."""
        loss = self.backward(inputs)
        flat = [weight.grad.flatten() for weight in self._weights if weight.grad is not None]
        sums = [x[: len(x) // _BUCKETS * _BUCKETS].view(-1, _BUCKETS).sum(0, dtype=torch.float32) for x in flat]
        gradient = torch.stack(sums).sum(0) / self._scaler.get_scale()
        del flat
        self._update()
        return loss, gradient

    def loss(self, inputs: Inputs, result: torch.Tensor) -> float:
        return result.item()

    def _update(self) -> None:
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


def _document_mask(positions: torch.Tensor) -> Any:
    """transformers would compile the making of this mask, which has taken minutes for a long packed row."""
    documents, length = (positions[0] == 0).cumsum(0, dtype=torch.int32), positions.shape[1]

    def visible(batch: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return (query >= key) & (documents[query] == documents[key])

    return create_block_mask(visible, None, None, length, length, positions.device)


class Generation(Step):
    def __init__(self, job: Job, shape: Model) -> None:
        import transformers

        super().__init__(job, shape)
        self._options: Inputs = {"do_sample": job.recipe.samples, "pad_token_id": 0}
        self._cache = None
        if job.has("compile"):  # one cache for all calls, or generate would capture its CUDA graph anew in each
            self._cache = transformers.StaticCache(self.model.config, max_cache_len=job.longest + job.most_new_tokens)
            config = transformers.CompileConfig(backend=job.options.compiler)
            config._compile_all_devices = True
            self._options |= {"past_key_values": self._cache, "compile_config": config}

    def inputs(self, draw: Draw) -> Inputs:
        width = max(draw.lengths)
        real = torch.arange(width, 0, -1) <= torch.tensor(draw.lengths)[:, None]
        tokens, mask = (x.to(self.device) for x in (self._tokens(draw, len(real), width) * real, real.long()))
        return {"input_ids": tokens, "attention_mask": mask, "max_new_tokens": draw.new_tokens}

    def __call__(self, inputs: Inputs) -> torch.Tensor:
        if self._cache is not None:
            self._cache.reset()
        return self.model.generate(**inputs, **self._options)

    def first(self, inputs: Inputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        return self(inputs), None

    def weight_bytes(self) -> float:
        """Those that one token reads: its own experts, and the embedding only if that is the head too."""
        routed = self.shape.other.get("num_experts_per_tok", 1) / self.shape.other.get("num_experts", 1)
        weights = [*self.model.model.layers.named_parameters(), ("head", self.model.lm_head.weight)]
        return sum(weight.nbytes * (routed if ".experts." in name else 1) for name, weight in weights)

    @torch.no_grad()
    def loss(self, inputs: Inputs, result: torch.Tensor) -> float:
        """Of the first rows' new tokens, in a pass without a cache. Wrong decoding picks tokens that are unlikely."""
        tokens, new = result[:4], inputs["max_new_tokens"]
        mask = pad(inputs["attention_mask"][:4], (0, new), value=1)
        logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False, logits_to_keep=new + 1).logits
        return torch.nn.functional.cross_entropy(
            logits[:, :-1].float().flatten(0, 1), tokens[:, -new:].flatten()
        ).item()
