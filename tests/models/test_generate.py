"""The fast loop of `generate` against the ordinary one. Without a GPU it runs the same steps, but from no graph."""

import contextlib
import copy
import functools
import gc
import logging
import threading
import types

import pytest
import torch
import transformers

import popcorn
from models.tiny import DEVICE, FAMILIES, VOCAB, build, calls, tokens
from popcorn._models.generation import attention, coverage, decoder, loop, sessions
from popcorn._models.generation import cache as step_cache
from popcorn._models.generation import prompt as plain_prompt
from popcorn._runtime import step_graph

DETAILS = {"return_dict_in_generate": True, "output_logits": True}
SAMPLED = {"do_sample": True, "temperature": 1.3, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")


@pytest.fixture(autouse=True)
def _on_any_device(monkeypatch):
    monkeypatch.setattr(loop, "DEVICES", (DEVICE,))
    monkeypatch.setattr(step_cache, "_FEWEST_SLOTS", 8)  # so that caches grow
    monkeypatch.setattr(step_cache, "_FIRST_BYTES", 0)
    monkeypatch.setattr(decoder, "_FIRST_TOKENS", 4)
    monkeypatch.setattr(plain_prompt, "MOST_PROMPT_TOKENS", 12)
    yield
    sessions.forget()


@functools.cache
def _built(family):
    torch.manual_seed(0)
    return build(family).eval()


def pair(family="llama", **changes):
    stock = build(family, **changes).eval() if changes else copy.deepcopy(_built(family))
    patched = copy.deepcopy(stock)
    popcorn.patch(patched)
    return stock, patched


def prompt(pads=(0, 3, 1), length=7):
    mask = (torch.arange(length) >= torch.tensor(pads)[:, None]).long().to(DEVICE)
    return {"input_ids": tokens(len(pads), length) * mask, "attention_mask": mask}


@contextlib.contextmanager
def reasons():
    """Why calls took the ordinary path, or had no graph."""
    found, handler = [], logging.Handler()
    handler.emit = lambda record: found.append(record.getMessage())
    decoder.LOG.addHandler(handler), decoder.LOG.setLevel(logging.INFO)
    try:
        yield found
    finally:
        decoder.LOG.removeHandler(handler), decoder.LOG.setLevel(logging.NOTSET)


def generate(model, **options):
    torch.manual_seed(1)
    return model.generate(**{"max_new_tokens": 9, "do_sample": False} | prompt() | DETAILS | options)


def cache_of(outputs):
    return outputs.get("cache") or outputs["past_key_values"]


def assert_same(stock, patched, because=None, tolerance=2e-4, **options):
    """Both give the same, and the patched model takes the fast loop unless there is a `because`."""
    expected, after = generate(stock, **copy.deepcopy(options)), torch.rand(1, device=DEVICE)
    with reasons() as found:
        got = generate(patched, **copy.deepcopy(options))
    assert torch.rand(1, device=DEVICE) == after
    found = [reason for reason in found if "ordinary" in reason]
    assert found == [] if because is None else because in found[0], found
    assert got.keys() == expected.keys()
    assert got.sequences.tolist() == expected.sequences.tolist()
    for name in {"logits", "scores"} & got.keys():
        torch.testing.assert_close(got[name], expected[name], atol=tolerance, rtol=tolerance)
    return expected, got


def assert_continues_alike(stock, expected, got, mask=None):
    """The stock model goes on from either cache."""
    assert cache_of(got).get_seq_length() == cache_of(expected).get_seq_length()
    sequences, mask = expected.sequences, prompt()["attention_mask"] if mask is None else mask
    mask = torch.nn.functional.pad(mask, (0, sequences.shape[1] - mask.shape[1]), value=1)
    given = {"input_ids": sequences, "attention_mask": mask, "max_new_tokens": 2}
    theirs, ours = (generate(stock, **given, past_key_values=cache_of(one)) for one in (expected, got))
    torch.testing.assert_close(ours.logits, theirs.logits, atol=2e-4, rtol=2e-4)


HYBRIDS = ("qwen3_next", "qwen3_5_text", "nemotron_h", "jamba", "lfm2", "kimi_linear")
# On a GPU, their experts may take the reference of `moe`, which waits for the device.
WAITING = {
    ("cuda", family) for family in ("gpt_oss", "deepseek_v3", "qwen3_next", "nemotron_h", "jamba", "kimi_linear")
}
NOT_COVERED = ("falcon_h1", "falcon_mamba", "llama4_text", "mamba", "mamba2")


@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in NOT_COVERED])
def test_tokens_logits_and_cache_match(family):
    stock, patched = pair(family)
    assert_continues_alike(stock, *assert_same(stock, patched, max_new_tokens=12))


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt_oss", "deepseek_v3", *HYBRIDS])
def test_a_single_prompt_fills_the_cache_alike(family):
    stock, patched = pair(family)
    for length in (4, 3):  # the second prompt comes from the graph
        single = prompt([0], length)
        outputs = assert_same(stock, patched, max_new_tokens=3, **single)
    assert sessions.IDLE[0].prompts or (DEVICE, family) in WAITING
    assert_continues_alike(stock, *outputs, single["attention_mask"])


def test_single_plain_prompts_run_at_two_lengths():
    stock, patched = pair()
    unusual = [
        prompt([0], 13),
        prompt([1], 5),
        prompt([0], 5) | {"position_ids": torch.arange(2, 7, device=DEVICE)[None]},
    ]
    for given, runs_itself in [*((prompt([0], n), False) for n in (5, 1, 12, 7)), *((one, True) for one in unusual)]:
        with calls() as seen, reasons() as found:
            assert_same(stock, patched, **given, **SAMPLED)
        widths = {call["q"].shape[2] for call in seen["rope"]}
        assert (bool(widths - {6, 12}), found) == (runs_itself, [])


@pytest.mark.parametrize("family", ["gemma2", "gemma3_text", "gpt_oss", "qwen3_5_text"])
def test_attention_in_one_op_gives_the_same(family, monkeypatch):
    monkeypatch.setattr(attention, "prefetches", lambda *_: True)
    stock, patched = pair(family)
    with calls() as seen:
        assert_continues_alike(stock, *assert_same(stock, patched))
    assert seen["attn_update"]
    assert not seen["rope_cache_update"]


@pytest.mark.measures
def test_a_kernel_without_records_gets_prefetch_if_it_will_be_measured():
    op, found = popcorn.KERNELS["linear_add"], []
    op.register("mine", dtypes=[torch.float32])(lambda x, weight, residual, prefetch: residual.addmm(x, weight.T))
    for measures, dtype in ((True, torch.float32), (True, torch.float16), (False, torch.float32)):
        x, weight = torch.ones(1, 72, dtype=dtype), torch.ones(72, 72, dtype=dtype)
        with popcorn.config(measure=measures):
            found.append(attention.prefetches(op, x, weight, x))
    assert found == [True, False, False]


def test_a_hook_keeps_a_prompt_that_has_a_graph_from_the_fast_loop():
    (stock, patched), seen = pair(), []
    assert_same(stock, patched, **prompt([0]))
    (session,), hook = sessions.IDLE, patched.model.norm.register_forward_hook(lambda *_: seen.append(1))
    assert_same(stock, patched, because="hooked", **prompt([0]))
    hook.remove()
    assert_same(stock, patched, **prompt([0]))
    assert (len(seen), sessions.IDLE) == (9, [session])


def test_a_usual_layer_takes_five_ops_and_attention():
    with calls() as seen:
        generate(pair("qwen3")[1], max_new_tokens=3)
    steps = len(seen["rope_cache_update"]) // 2
    assert steps >= 2
    assert [len(seen[op]) // steps for op in ("rms_norm_projections", "rms_norm_glu", "linear_add")] == [2, 2, 4]
    assert seen["rope_cache_update"][0]["q_norm_weight"] is not None


@pytest.mark.parametrize("family", ["mistral", "qwen3_next", "nemotron_h"])
def test_steps_past_the_last_stop_token_leave_no_trace(family):
    stock, patched = pair(family)
    stops = generate(stock, **SAMPLED).sequences[[0, 1, 2], [8, 9, 12]].tolist()
    expected, got = assert_same(stock, patched, eos_token_id=stops, max_new_tokens=30, **SAMPLED)
    assert got.sequences.shape[1] <= 13
    assert_continues_alike(stock, expected, got)


@pytest.mark.parametrize(
    "options",
    [
        SAMPLED,
        SAMPLED | {"output_scores": True},
        SAMPLED | {"repetition_penalty": 1.4, "typical_p": 0.8, "num_return_sequences": 2},
        {"eos_token_id": list(range(2, 40)), "min_new_tokens": 4, "no_repeat_ngram_size": 2, "output_scores": True},
        {"attention_mask": torch.tensor([[1, 0, 1, 1, 0, 1, 1]] * 3, device=DEVICE)},
        {"position_ids": 2 * torch.arange(7, device=DEVICE)[None]},
        {"input_ids": tokens(1, 1), "attention_mask": None},
        {"input_ids": None, "inputs_embeds": torch.randn(3, 7, 32, device=DEVICE)},
        {"prefill_chunk_size": 4},
        {"max_time": 1e4, "tokenizer": "which stop strings need"},
    ],
    ids=lambda options: "+".join(sorted(options.keys() - SAMPLED.keys())) or "sampled",
)
def test_options_are_obeyed(options):
    assert_same(*pair(), **options)


def test_a_given_cache_is_continued_and_filled():
    (stock, patched), caches = pair("gemma3_text"), []
    for model in (stock, patched):
        caches.append(transformers.DynamicCache(config=model.config))
        first = generate(model, past_key_values=caches[-1], return_dict_in_generate=False, output_logits=False)
        mask = torch.nn.functional.pad(prompt()["attention_mask"], (0, 11), value=1)
        more = {"input_ids": torch.cat([first, tokens(3, 2)], 1), "attention_mask": mask}
        with reasons() as found:
            caches.append(generate(model, past_key_values=caches.pop(), **more))
    assert found == []
    torch.testing.assert_close(caches[1].logits, caches[0].logits, atol=2e-4, rtol=2e-4)


def test_a_streamer_gets_each_token_once():
    class Streamer(list):
        def put(self, value):
            self.append(value.tolist())

        def end(self):
            self.append("end")

    (stock, patched), streamers = pair(), (Streamer(), Streamer())
    stops = generate(stock).sequences[:, 11].tolist()
    for model, streamer in zip((stock, patched), streamers, strict=True):
        generate(model, streamer=streamer, eos_token_id=stops)
    assert streamers[1] == streamers[0]


class Doubling(transformers.LogitsProcessor):
    def __call__(self, input_ids, scores):
        return 2 * scores


@pytest.mark.parametrize(
    ("family", "options", "because"),
    [
        ("llama", {"logits_processor": [Doubling()]}, "Doubling"),
        ("llama", {"output_hidden_states": True}, "output"),
        ("mistral", {"past_key_values": transformers.DynamicCache(), **prompt([0])}, "does not see"),
        ("llama4_text", {}, "attention runs its own code"),
        ("llama", {"pad_token_id": -1, "eos_token_id": list(range(VOCAB))}, "outside the vocabulary"),
        ("llama", {"use_cache": False}, "DynamicCache"),
        ("mistral", {"attention_mask": torch.tensor([[1, 1, 1, 1, 1, 0, 1]] * 3, device=DEVICE)}, "window"),
        ("mistral", {"past_key_values": transformers.DynamicCache()}, "does not see what its cache holds"),
    ],
)
def test_what_is_not_covered_takes_the_ordinary_path(family, options, because):
    assert_same(*pair(family), because=because, **options)


def test_a_hook_sees_every_step_even_after_a_fast_call():
    (stock, patched), seen = pair(), []
    assert_same(stock, patched)
    patched.model.layers[1].mlp.up_proj.register_forward_hook(lambda *_: seen.append(1))
    assert_same(stock, patched, because="hooked")
    assert len(seen) == 9


@pytest.mark.parametrize("name", ["model.embed_tokens", "model.norm", "lm_head"])
def test_a_wrapper_around_a_class_sees_every_step(name, monkeypatch):
    (stock, patched), seen = pair(), []
    cls, module = type(stock.get_submodule(name)), patched.get_submodule(name)
    forward = cls.forward
    monkeypatch.setattr(cls, "forward", functools.wraps(forward)(lambda self, x: seen.append(self) or forward(self, x)))
    assert_same(stock, patched, because="code from elsewhere")
    assert seen.count(module) == 9


def test_layers_that_keep_their_old_indices_take_the_ordinary_path():
    models = pair(num_hidden_layers=3)
    for model in models:
        del model.model.layers[1]
    assert_same(*models, because="old places", **prompt([0]))


def test_a_given_cache_is_filled_even_if_transformers_does_not_mark_it(monkeypatch):
    prepare, (_, patched) = transformers.GenerationMixin._prepare_cache_for_generation, pair()
    cache = transformers.DynamicCache(config=patched.config)

    def unmarked(*args, **kwargs):
        prepare(*args, **kwargs)
        vars(cache).pop(coverage._PASSED_IN)

    monkeypatch.setattr(transformers.GenerationMixin, "_prepare_cache_for_generation", unmarked)
    generate(patched, past_key_values=cache, return_dict_in_generate=False, output_logits=False)
    assert cache.get_seq_length() == 15


def test_a_cache_that_nobody_holds_is_not_written_back(monkeypatch):
    monkeypatch.delattr(step_cache.StepCache, "store")
    assert generate(pair()[1], return_dict_in_generate=False, output_logits=False).shape == (3, 16)


def test_no_graph_outlives_a_cache_that_ran_out_of_memory_while_growing(monkeypatch):
    stock, patched = pair()
    generate(patched, max_new_tokens=3)
    (session,), grown = sessions.IDLE, []
    session.prompts = {12: sessions.Capture("holds the old addresses")}

    def pad(x, sizes):
        if len(grown) == 2:
            raise torch.OutOfMemoryError
        grown.append(torch.nn.functional.pad(x, sizes))
        return grown[-1]

    monkeypatch.setattr(step_cache, "F", types.SimpleNamespace(pad=pad))
    with pytest.raises(torch.OutOfMemoryError):
        generate(patched, max_new_tokens=20, return_dict_in_generate=False, output_logits=False)
    assert (session.step.graph, session.prompts[12].graph) == (None, None)
    step_cache.F.pad = torch.nn.functional.pad
    assert_same(stock, patched, max_new_tokens=20)


def test_a_large_pool_goes_with_the_last_model(monkeypatch):
    generate(model := pair()[1], max_new_tokens=3)
    pool = step_graph.Pool()
    pool.size = 2**30
    monkeypatch.setitem(step_graph._POOLS, "a stream", pool)
    del model
    gc.collect()
    assert pool.size == 0


def test_skipping_it_leaves_the_ordinary_loop():
    _, patched = pair()
    popcorn.patch(patched, skip=["generate"])
    generate(patched)
    assert sessions.IDLE == []


@pytest.mark.parametrize("kind", ["dynamic", "longrope"])
def test_frequencies_that_follow_the_length(kind):
    factors = {"short_factor": [1.0] * 4, "long_factor": [3.0] * 4, "original_max_position_embeddings": 16}
    rope = {"rope_type": kind, "rope_theta": 100.0, "factor": 2.0} | (factors if kind == "longrope" else {})
    stock, patched = pair(rope_parameters=rope, max_position_embeddings=16 if kind == "dynamic" else 32)
    assert_same(stock, patched)
    assert_same(stock, patched, **prompt([0]))
    assert_same(stock, patched, because="frequencies" if kind == "dynamic" else None, **prompt([0], 18))
    assert_same(stock, patched, because="frequencies", max_new_tokens=14)
    assert_same(stock, patched, because="frequencies" if kind == "dynamic" else None, **prompt(length=18))
    assert_same(stock, patched)


def test_other_prompts_and_batches_share_a_session():
    stock, patched = pair()
    assert_same(stock, patched, max_new_tokens=16)
    (session,), graph = sessions.IDLE, sessions.IDLE[0].step.graph
    assert (graph is not None) == (DEVICE == "cuda")
    assert_same(stock, patched, **prompt((2, 0, 0, 4), 10), **SAMPLED)
    assert ([session], graph) == (sessions.IDLE, session.step.graph)


def _replace(model):
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


@pytest.mark.parametrize(
    ("change", "is_new"),
    [
        (lambda model: model.model.layers[0].mlp.up_proj.weight.data.mul_(-1), False),
        (_replace, True),
        (lambda model: model.double(), True),
        (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 2.0), True),
        (lambda model: setattr(model.config, "num_hidden_layers", 2), False),
        (lambda model: setattr(model.config, "final_logit_softcapping", 0.5), True),
        (lambda model: model.train(), True),
    ],
)
def test_a_change_between_calls_is_obeyed(change, is_new):
    stock, patched = pair("gemma3_text")
    generate(patched)
    change(stock), change(patched)
    assert_same(stock, patched)
    assert len(sessions.IDLE) == 1 + is_new


def test_dropout_takes_the_ordinary_path():
    _, patched = pair("phi3", resid_pdrop=0.5)
    with reasons() as found:
        generate(patched.train())
    assert "dropout" in found[0]


def test_fp8_is_covered_only_in_evaluation():
    stock, patched = pair()
    popcorn.patch(patched, precision="fp8_all")
    assert_same(stock, patched)
    with reasons() as found:
        generate(patched.train(), max_new_tokens=3)
    assert "FP8" in found[0]


def test_adapters_are_switched_and_merged():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    stock = peft.get_peft_model(pair()[0], config)
    stock.add_adapter("other", copy.deepcopy(config))
    patched = copy.deepcopy(stock.eval())
    popcorn.patch(patched)
    seen = [assert_same(stock, patched)[1]]
    with stock.disable_adapter(), patched.disable_adapter():
        seen.append(assert_same(stock, patched)[1])
    stock.set_adapter("other"), patched.set_adapter("other")
    seen.append(assert_same(stock, patched)[1])
    assert len({str(one.sequences) for one in seen}) == len(sessions.IDLE) == 3
    stock.merge_adapter(), patched.merge_adapter()
    assert_same(stock, patched)
    assert_same(stock.merge_and_unload(), patched.merge_and_unload())


def _error(model, exact, context=contextlib.nullcontext):
    """Of the logits, against those of the `exact` model for the same tokens."""
    with context(), reasons() as found:
        outputs = generate(model, **prompt((0, 0, 0, 0)), max_new_tokens=16)
    assert found == []
    truth = exact(outputs.sequences).logits[:, 6:-1]
    return (torch.stack(outputs.logits, 1) - truth).norm()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_text"])
def test_16_bits_are_as_close_to_float32_as_stock(family):
    (stock, patched), exact = pair(family), _built(family)
    autocast = functools.partial(torch.autocast, DEVICE, torch.bfloat16)
    assert _error(patched, exact, autocast) < 1.5 * _error(stock, exact, autocast)
    assert_same(stock, patched)
    assert _error(patched.bfloat16(), exact) < 1.5 * _error(stock.bfloat16(), exact)


def test_a_forward_that_accelerate_has_wrapped_keeps_its_autocast():
    to_float32 = pytest.importorskip("accelerate.utils").convert_outputs_to_fp32
    _, patched = pair()
    with torch.autocast(DEVICE, torch.bfloat16):
        expected = generate(patched)
    patched.forward = types.MethodType(
        to_float32(torch.autocast(DEVICE, torch.bfloat16)(type(patched).forward)), patched
    )
    with reasons() as found:
        assert torch.equal(torch.stack(generate(patched).logits), torch.stack(expected.logits))
        patched.forward = functools.partial(type(patched).forward, patched)
        generate(patched)
    assert found == ["generate takes the ordinary path, because its forward is wrapped"]


def test_inference_mode_and_no_grad_share_a_session():
    stock, patched = pair("qwen3_5_text")
    with torch.inference_mode():
        assert_same(stock, patched)
    assert_same(stock, patched)
    with torch.inference_mode():
        assert_same(stock, patched)


def test_two_threads_get_their_own_tokens():
    (stock, patched), results, start = pair(), {}, threading.Barrier(2)

    def work(length):
        start.wait()
        results[length] = [generate(patched, **prompt(length=length)).sequences.tolist() for _ in range(3)]

    threads = [threading.Thread(target=work, args=(length,)) for length in (6, 8)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert results == {n: [generate(stock, **prompt(length=n)).sequences.tolist()] * 3 for n in (6, 8)}


def test_rollouts_and_training_steps_alternate_and_keep_nothing():
    stock, patched = pair()
    optimizers, held = [torch.optim.SGD(model.parameters(), 0.05) for model in (stock, patched)], []
    for _ in range(4):
        sequences = assert_same(stock, patched, tolerance=1e-3, **SAMPLED)[0].sequences
        for model, optimizer in zip((stock, patched), optimizers, strict=True):
            model(sequences, labels=sequences).loss.backward()
            optimizer.step(), optimizer.zero_grad()
        assert [(one.cache, one.step.graph) for one in sessions.IDLE] == [(None, None)]
        held.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if DEVICE == "cuda" else None)
    assert held[-1] == held[-2]


def test_what_is_kept_is_bounded_and_follows_the_tokens(monkeypatch):
    _, patched = pair()
    monkeypatch.setattr(sessions, "_MOST_IDLE", 4)
    for batch in (1, 2, 3, 5, 9):
        generate(patched, **prompt([0] * batch), max_new_tokens=10**6, eos_token_id=list(range(VOCAB)))
    assert [(one.cache.rows, one.cache.slots) for one in sessions.IDLE] == [(16, 16), (8, 16), (4, 16), (2, 16)]
    del patched
    gc.collect()
    assert sessions.IDLE == []
    monkeypatch.setattr(sessions, "_MOST_SHARE", 1e-12), monkeypatch.setattr(sessions, "_MOST_HOST_BYTES", 100)
    generate(model := pair()[1])
    assert [(one.owner(), one.cache) for one in sessions.IDLE] == [(model, None)]


@needs_gpu
@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_next"])
def test_the_kernels_give_stock_tokens_from_a_graph(family):
    stock, patched = pair(family)
    ops = ["rms_norm_projections", "rms_norm_glu", "linear_add", "rope_cache_update", "sample"]
    with contextlib.ExitStack() as forced:
        for op in (*ops, "causal_conv1d_update", "gated_delta_rule_update"):
            forced.enter_context(popcorn.KERNELS[op]["popcorn"])
        assert_continues_alike(stock, *assert_same(stock, patched, **SAMPLED))
        assert_same(stock, patched, **prompt([0]))
    assert family == "qwen3_next" or all(one.step.graph for one in sessions.IDLE)  # the reference of `moe` waits


@needs_gpu
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_5_text"])
def test_the_kernels_that_prefetch_are_as_close_to_float32_as_stock(family):
    def typical_error(model):
        """The median over tokens, as a few of a tiny model's logits are ill-conditioned."""
        errors = []
        for length in range(4, 12):
            outputs = generate(model, **prompt([0], length))
            errors += (torch.cat(outputs.logits) - exact(outputs.sequences).logits[0, length - 1 : -1]).norm(dim=1)
        return torch.stack(errors).median()

    torch.manual_seed(0)
    exact = build(family, head_dim=64).eval()
    stock, patched = (copy.deepcopy(exact).bfloat16() for _ in range(2))
    popcorn.patch(patched)
    with contextlib.ExitStack() as forced, calls() as seen:
        for op in ("rms_norm_projections", "rms_norm_glu", "linear_add", "attn_update"):
            forced.enter_context(popcorn.KERNELS[op]["popcorn_cuda"])
        error = typical_error(patched)
    assert all(call["prefetch"] for op in ("rms_norm_glu", "attn_update") for call in seen[op])
    assert seen["attn_update"]
    assert error < 1.5 * typical_error(stock)


@needs_gpu
def test_the_host_waits_once_in_several_tokens_and_replays_for_each():
    _, patched = pair()
    options = {"max_new_tokens": 40, "min_new_tokens": 40, "eos_token_id": 2}
    generate(patched, **options)
    with torch.profiler.profile() as profile:
        generate(patched, **options)
    counts = {event.key: event.count for event in profile.key_averages()}
    assert counts["cudaGraphLaunch"] == 39
    assert sum(count for name, count in counts.items() if "Synchronize" in name) < 25
