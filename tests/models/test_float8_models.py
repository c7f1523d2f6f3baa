"""`precision="fp8"`, against the same model with each block's linear layers replaced by `fp8_linear`."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import popcorn
from models.tiny import DEVICE, assert_alike, build, step, tokens
from popcorn._models.float8 import linears
from popcorn._models.swap import swap_of
from popcorn._ops.float8_products import fp8_linear

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="the GPU has no FP8"
)
ALIKE = 0.02  # layers that share a scale differ in their subnormals; FP8 itself moves the gradients by about 0.15


def pair(family="llama", **changes):
    plain = build(family, **changes)
    patched = copy.deepcopy(plain)
    report = popcorn.patch(patched, precision="fp8_all")
    for name, module in plain.named_modules():
        if isinstance(module, torch.nn.Linear) and name in report.replaced:
            module.forward = lambda x, module=module: fp8_linear(x, module.weight, module.bias)
    return plain, patched


@pytest.mark.parametrize("family", ["llama", "qwen2", "gemma3_text", "phi3"])
def test_a_step_is_that_of_fp8_linear_layers(family):
    plain, patched = pair(family)
    assert_alike(found := step(patched), step(plain), ALIKE)
    popcorn.unpatch(patched)
    with pytest.raises(AssertionError):
        assert_alike(found, step(patched), ALIKE)


def test_padding_and_packing():
    plain, patched = pair()
    mask = (torch.arange(11) < torch.tensor([[11], [4]])).long()
    padded = {"attention_mask": mask, "labels": tokens().cpu().masked_fill(mask == 0, -100)}
    packed = {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 0, 1, 2, 3]] * 2), "use_cache": False}
    for inputs in (padded, packed):
        assert_alike(step(patched, **inputs), step(plain, **inputs), ALIKE)


def test_a_weight_is_never_rounded_from_an_old_value():
    _, patched = pair()
    optimizer = torch.optim.AdamW(patched.parameters(), 0.1, fused=True)
    for change in (optimizer.step, lambda: [weight.data.mul_(5) for weight in patched.parameters()]):
        step(patched)
        change()
        assert_alike(step(patched), step(pickle.loads(pickle.dumps(patched))), 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(reentrant):
    patched, inputs = pair()[1].bfloat16().train(), {"input_ids": tokens(2, 16), "use_cache": False}
    patched.model.layers[1].register_forward_pre_hook(
        lambda *_: None
    )  # like a checkpoint, it keeps the layers' adds apart
    expected = step(patched, **inputs)
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_alike(step(patched, **inputs), expected, 1e-5)


@pytest.mark.parametrize("patched_first", [False, True])
def test_fsdp2_changes_nothing(patched_first, tmp_path):
    model = pair()[1]
    expected = step(model)
    if not patched_first:
        popcorn.unpatch(model)
    dist.init_process_group("gloo" if DEVICE == "cpu" else "nccl", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        mesh = init_device_mesh(DEVICE, (1,))
        for module in (model.model.layers[0].mlp.up_proj, *model.model.layers, model):
            fully_shard(module, mesh=mesh)
        if not patched_first:
            assert "model.layers.0.mlp.up_proj" in popcorn.patch(model, precision="fp8_all").replaced
        model.zero_grad()
        model(tokens(), labels=tokens()).loss.backward()
        found = {name: weight.grad.full_tensor() for name, weight in model.named_parameters()}
    finally:
        dist.destroy_process_group()
    assert_alike(found, {name: expected[name] for name in found}, ALIKE)


def test_lora_on_a_frozen_base():
    peft = pytest.importorskip("peft")
    found = []
    for model in pair():
        torch.manual_seed(0)
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        found.append(step(peft.get_peft_model(model, config)))
    assert_alike(*found, ALIKE)
    report = popcorn.patch(model, precision="fp8_all")
    assert "model.layers.0.mlp.up_proj.base_layer" in report.replaced
    assert "adapter" in report.left["model.layers.0.mlp.up_proj.lora_A.default"]


def test_experts_are_fp8_mlps():
    experts = pair("mixtral")[1].model.layers[0].mlp.experts
    x, shares = (torch.randn(shape, device=DEVICE, requires_grad=True) for shape in ((21, 32), (21, 2)))
    indices = torch.stack([torch.arange(21) % 2, torch.arange(21) % 2 + 3], 1).to(DEVICE)  # none for 2; 4 is no expert
    expected = torch.zeros_like(x)
    for expert in (0, 1, 3):
        token, slot = (indices == expert).nonzero().T
        a, b = fp8_linear(x[token], experts.gate_up_proj[expert]).chunk(2, -1)
        y = fp8_linear(torch.nn.functional.silu(a) * b, experts.down_proj[expert])
        expected = expected.index_add(0, token, y * shares[token, slot, None])
    leaves, dy = (x, shares, *experts.parameters()), torch.randn_like(x)
    got, expected = (
        dict(enumerate([y, *torch.autograd.grad(y, leaves, dy)])) for y in (experts(x, indices, shares), expected)
    )
    assert_alike(got, expected, ALIKE)


def test_fused_norms_hand_their_bytes_to_the_products(monkeypatch):
    model, inputs, casts = build().bfloat16(), {"input_ids": tokens(2, 16)}, []
    popcorn.patch(model, precision="fp8_all")
    cast = popcorn._models.float8.operands.fp8_cast_transpose
    monkeypatch.setattr("popcorn._models.float8.operands.fp8_cast_transpose", lambda *a: casts.append(a[5]) or cast(*a))
    fused = step(model, **inputs)
    count = casts.count("both")
    for module in model.modules():
        if getattr(swap_of(module), "float8", None):
            swap_of(module).float8 = None
    assert_alike(fused, step(model, **inputs), 0.25)
    assert (count, casts.count("both") - count) == (5, 12)  # left: o's input, the gradients of q, k, v, and the last dy


def test_a_fused_norms_result_is_not_saved():
    model, saved = build().bfloat16(), []
    popcorn.patch(model, precision="fp8_all")
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        model(tokens(2, 16))
    assert saved.count(torch.float8_e4m3fn) == model.config.num_hidden_layers  # attention's result


def test_a_hook_that_edits_a_norms_result_is_obeyed():
    model = build().bfloat16()
    popcorn.patch(model, precision="fp8_all")
    model.model.layers[0].mlp.register_forward_pre_hook(lambda module, args: (args[0].zero_(),))
    assert not step(model, input_ids=tokens(2, 16))["model.layers.0.mlp.up_proj.weight"].any()


def test_autocast_keeps_the_dtypes_and_an_overflow_shows():
    plain, patched = pair()
    with torch.autocast(DEVICE, torch.float16):
        loss = patched(tokens(), labels=tokens()).loss
    (1e9 * loss).backward()
    assert abs(loss - step(plain)["loss"]) < 0.05
    assert {name: x.dtype for name, x in patched.state_dict().items()} == dict.fromkeys(
        plain.state_dict(), torch.float32
    )
    assert patched.model.layers[0].mlp.up_proj.weight.grad.isnan().all()


def test_compiling_adds_no_graph_break():
    _, patched = pair(num_hidden_layers=1)
    expected = step(patched, use_cache=False)
    patched.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert_alike(step(patched, use_cache=False), expected, ALIKE)


def test_the_report_says_what_stays_in_16_bits():
    with torch.device("meta"):
        model = build("qwen3_moe", hidden_size=2048, intermediate_size=8200, head_dim=128, num_attention_heads=16)
    assert not any("proj" in name for name in popcorn.patch(model).replaced)
    report = popcorn.patch(model, precision="fp8")
    assert all(f"model.layers.0.self_attn.{name}_proj" in report.replaced for name in "qkvo")
    assert "slower in FP8" in report.left["model.layers.0.mlp.experts"]
    assert "too small" in popcorn.patch(build(), precision="fp8").left["model.layers.0.mlp.up_proj"]
    assert "multiples of 16" in report.left["model.layers.1.mlp.up_proj"]
    assert "output layer" in report.left["lm_head"]
    with pytest.raises(ValueError, match="precision 'fp4'"):
        popcorn.patch(model, precision="fp4")


@pytest.mark.parametrize(
    ("family", "changes", "name", "reason"),
    [
        ("afmoe", {"num_experts": 16}, "model.layers.1.mlp.router.gate", "router"),
        ("hunyuan_v1_moe", {"num_experts": 16}, "model.layers.1.mlp.gate.wg", "router"),
        ("mamba", {"time_step_rank": 16}, "backbone.layers.0.mixer.dt_proj", "scan"),
    ],
)
def test_nested_routers_and_mambas_steps_stay_in_16_bits(family, changes, name, reason):
    with torch.device("meta"):
        model = build(family, **changes)
    assert reason in popcorn.patch(model, precision="fp8_all").left[name]


def test_decoding_stays_in_16_bits():
    stock = build().eval()
    popcorn.patch(patched := copy.deepcopy(stock), precision="fp8_all")
    with torch.no_grad():
        torch.testing.assert_close(patched(tokens()).logits, stock(tokens()).logits, rtol=1e-4, atol=1e-4)


def test_a_gpu_without_fp8_gets_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    monkeypatch.setattr(linears, "_lacks_float8", linears._lacks_float8.__wrapped__)
    with pytest.raises(RuntimeError, match=r"8\.9 or later.*got NVIDIA A100; omit it"):
        linears.require_float8("popcorn.patch", torch.device("cuda", 0), "omit it")


def test_the_module_has_a_linear_layers_state():
    layer, x = popcorn.nn.Float8Linear(20, 7, device=DEVICE, scaling="row"), torch.randn(3, 1, 20, device=DEVICE)
    torch.nn.Linear(20, 7).load_state_dict(layer.state_dict())
    torch.testing.assert_close(layer(x), fp8_linear(x, layer.weight, layer.bias, "row"), rtol=1e-3, atol=1e-3)


def test_a_second_derivative_raises():
    linear, x = pair()[1].model.layers[0].self_attn.o_proj, torch.randn(3, 32, device=DEVICE, requires_grad=True)
    with pytest.raises(RuntimeError, match="FP8 has no second derivative"):
        torch.autograd.grad(linear(x).sum(), x, create_graph=True)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
@pytest.mark.parametrize(
    ("family", "seq", "changes"),
    [
        ("llama", 32, {}),
        ("qwen2", 37, {}),
        # Rounding in the first layer makes a second layer's router pick other experts, unless it takes them all.
        ("mixtral", 37, {"num_hidden_layers": 1}),
        ("mixtral", 37, {"num_experts_per_tok": 4}),
    ],
)
def test_the_kernels_give_the_references_step(family, seq, changes):
    model, inputs = build(family, **{"num_hidden_layers": 2} | changes).bfloat16(), {"input_ids": tokens(2, seq)}
    popcorn.patch(model, precision="fp8_all")
    expected = step(model, **inputs)
    with contextlib.ExitStack() as forced, torch.autograd.set_multithreading_enabled(False):
        for name, op in popcorn.KERNELS.items():
            if name.startswith("fp8_"):
                forced.enter_context(op["aten" if name in ("fp8_matmul", "fp8_outer") else "popcorn"])
        steps = [step(model, **inputs) for _ in range(12)]  # enough for the calls to be replayed
    assert_alike(steps[0], expected, 0.2)  # a bit in bfloat16 may become a step in 8 bits
    assert_alike(steps[-1], steps[0], 0.02)
