"""Builds a variant's model, and its training step or call of `generate`."""

import importlib
import itertools
import math
import sys
from typing import Any

import torch
from torch.nn.attention.flex_attention import create_block_mask
from torch.nn.functional import pad

import popcorn
from recipes.catalog import Model
from recipes.job import Draw, Job

Inputs = dict[str, Any]

_IGNORED = -100
_BUCKETS = 251  # a prime, so that no row or column of a weight falls into one sum
# transformers imports these if it finds them, which takes seconds in every process.
_UNUSED = ("sklearn", "scipy", "torchvision", "torchaudio", "timm")


def configure(job: Job) -> None:
    """Imports the variant's libraries, and makes the settings that hold for its whole process."""
    hidden = [name for name in _UNUSED + ("fla",) * (not job.has("fla")) if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    family = job.model.family.removesuffix("_text")
    importlib.import_module(f"transformers.models.{family}.modeling_{family}")  # which uses FLA if it finds it
    if "fla" in hidden:
        del sys.modules["fla"]
    if job.recipe.lora:
        importlib.import_module("peft")
    if job.has("liger"):
        name = job.model.family if family == "gemma3" else family
        getattr(importlib.import_module("liger_kernel.transformers"), f"apply_liger_kernel_to_{name}")()
    if job.recipe.generates and not job.has("popcorn"):
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, so decoding is ten times slower
    torch.compiler.config.recompile_limit = 64
    torch.compiler.config.automatic_dynamic_shapes = not job.has("buckets")


def stock_model(job: Job, shape: Model, device: str) -> Any:
    import transformers

    config = transformers.AutoConfig.for_model(
        shape.family,
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_dim,
        vocab_size=shape.vocab,
        tie_word_embeddings=shape.tied,
        max_position_embeddings=131072,
        use_cache=job.recipe.generates,
        pad_token_id=None,
        eos_token_id=None,
        **shape.other,
    )
    attention = "eager" if shape.family == "gpt_oss" else "sdpa"  # which has no sinks
    attention = "flex_attention" if job.has("flex") else "flash_attention_4" if job.has("flash") else attention
    dtype = torch.float32 if job.recipe.autocast else torch.bfloat16
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation=attention)


class Step:
    """A variant's model, which holds no weights between `release` and `draw_weights`."""

    def __init__(self, job: Job, shape: Model) -> None:
        self.job, self.shape, self.device = job, shape, torch.device(job.options.device)
        self.model = self.base = stock_model(job, shape, job.options.device)
        if job.recipe.checkpointed:
            self.base.gradient_checkpointing_enable({"use_reentrant": False})
        if job.recipe.lora:
            import peft

            config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
            with self.device:  # float32 adapters, which are peft's default, slow the peers down
                self.model = peft.get_peft_model(self.base, config, autocast_adapter_dtype=False)
        self.model.train(not job.recipe.generates)
        self.report = str(popcorn.patch(self.model, skip=job.options.skip)) if job.has("popcorn") else None
        storages = [weight.untyped_storage() for weight in self.model.parameters() if weight.ndim > 1]
        self._storages = [(storage, storage.nbytes()) for storage in storages]

    def release(self) -> None:
        self.model.zero_grad()
        for storage, _ in self._storages:
            storage.resize_(0)

    @torch.no_grad()
    def draw_weights(self) -> None:
        """The same in every variant, whichever classes its modules have. Norms keep their gain of one."""
        for storage, size in self._storages:
            if not storage.nbytes():
                storage.resize_(size)
        generator = torch.Generator(self.device).manual_seed(self.job.options.seed)
        for name, weight in sorted(self.model.named_parameters(), key=lambda named: named[0]):
            if weight.ndim > 1 or "norm" not in name:
                weight.normal_(0, 0.02, generator=generator)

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
        for layer in self.base.model.layers:
            layer.compile(backend=self.job.options.compiler)
        if not self.job.has("liger", "popcorn"):  # which fuse the loss themselves
            self.base.loss_function = torch.compile(self.base.loss_function, backend=self.job.options.compiler)

    def inputs(self, draw: Draw) -> Inputs:
        layout, lengths = self.job.recipe.layout, draw.lengths
        rows = (sum(lengths),) if layout == "packed" else lengths
        width = self.job.padded_width(max(rows))
        real = torch.arange(width) < torch.tensor(rows)[:, None]
        tokens = pad(self._tokens(draw, len(rows), max(rows)), (0, width - max(rows))) * real
        # Rows of one length need no mask when they are padded further: no real token looks ahead.
        inputs: Inputs = {"input_ids": tokens, "labels": tokens.masked_fill(~real, _IGNORED)}
        if layout == "padded":
            inputs["attention_mask"] = real.long()
        if layout == "packed":
            lengths = (*lengths, width - rows[0]) if width > rows[0] else lengths
            inputs["position_ids"] = torch.cat([torch.arange(length) for length in lengths])[None]
            inputs["labels"][inputs["position_ids"] == 0] = _IGNORED
            if self.job.has("flash"):
                offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
                inputs |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
                inputs |= dict.fromkeys(("max_length_q", "max_length_k"), max(lengths))
        if self.job.has("liger"):  # four chunks of logits; by default there are up to 200, which halves its speed
            inputs["chunk_mem_const"] = math.ceil(self.shape.vocab / self.shape.hidden / 4)
        return {name: x.to(self.device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}

    def backward(self, inputs: Inputs, head: bool = True) -> torch.Tensor:
        """Without `head`, the layers run as usual, but only one position's logits are computed."""
        if self.job.has("flex") and self.job.recipe.layout == "packed":
            inputs = inputs | {"attention_mask": _document_mask(inputs["position_ids"])}
        autocast = self.job.recipe.autocast
        with torch.autocast(self.device.type, getattr(torch, autocast or "bfloat16"), enabled=bool(autocast)):
            if head:
                loss = self.model(**inputs).loss
            else:
                loss = self.model(**inputs | {"labels": None, "logits_to_keep": 1}).logits.float().mean()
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

    @torch.no_grad()
    def loss(self, inputs: Inputs, result: torch.Tensor) -> float:
        """Of the first rows' new tokens, in a pass without a cache. Wrong decoding picks tokens that are unlikely."""
        tokens, new = result[:4], inputs["max_new_tokens"]
        mask = pad(inputs["attention_mask"][:4], (0, new), value=1)
        logits = self.model(input_ids=tokens, attention_mask=mask, use_cache=False, logits_to_keep=new + 1).logits
        return torch.nn.functional.cross_entropy(
            logits[:, :-1].float().flatten(0, 1), tokens[:, -new:].flatten()
        ).item()
