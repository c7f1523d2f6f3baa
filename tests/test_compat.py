"""What Popcorn relies on each private name of torch and Triton to do."""

import ast
import contextvars
import importlib
import inspect
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from popcorn import _compat
from support.processes import run_python

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
# Of tensors, modules and the like. Those added by hand are set or read by torch without being declared.
ATTRIBUTES = {
    *(name for owner in (torch.Tensor, torch.nn.Module(), torch.autograd.forward_ad) for name in dir(owner)),
    *(
        "_input_metadata",
        "_forward_cls",
        "_dynamo_marked_constant",
        "_op_dispatcher",
        "_schema",
        "_validate_args",
        "_orig_mod",
        "_compiled_call_impl",
        "_local_tensor",
    ),
}
ATTRIBUTES = {name for name in ATTRIBUTES if re.match(r"_[A-Za-z]", name)} - {"_values", "_indices", "_grad"}


@pytest.mark.parametrize("name", _compat.NAMES)
def test_a_name_exists(name):
    if name.startswith("cuda_get") and not torch.backends.cuda.is_built():
        pytest.skip("only CUDA builds have it")
    if _compat.NAMES[name].startswith("triton"):
        pytest.importorskip("triton")
    assert getattr(_compat, name) is not None


def test_every_name_is_tested_here():
    own = [name for name, value in vars(_compat).items() if getattr(value, "__module__", None) == _compat.__name__]
    tested = set(re.findall(r"_compat\.(\w+)", Path(__file__).read_text()))
    assert {name for name in (*_compat.NAMES, *own) if not name.startswith("_")} - tested == set()


def test_a_name_that_has_moved_is_an_error_even_for_hasattr(monkeypatch):
    monkeypatch.setitem(_compat.NAMES, "gone", "torch._C:_gone")
    with pytest.raises(_compat.Missing, match=r"needs torch._C:_gone, which torch 2\.\d+.* lacks"):
        hasattr(_compat, "gone")


def test_device_properties_take_a_name_that_rocm_lacks(monkeypatch):
    _compat.offer_shared_memory_limit()
    assert hasattr(torch.cuda._CudaDeviceProperties, "shared_memory_per_block_optin")
    on_rocm = type("Properties", (), {"shared_memory_per_block": 65536})
    monkeypatch.setattr(torch.cuda, "_CudaDeviceProperties", on_rocm)
    _compat.offer_shared_memory_limit()
    assert on_rocm().shared_memory_per_block_optin == 65536


def test_importing_popcorn_loads_no_compiler():
    code = "import sys, popcorn; print([m for m in ('torch._dynamo', 'torch._inductor', 'triton') if m in sys.modules])"
    assert run_python("-c", code).strip() == "[]"


def test_transforms():
    def state():
        levels = _compat.get_interpreter_stack() or ()
        return _compat.are_functorch_transforms_active(), [level.key().name for level in levels]

    def inside(x):
        assert state() == (True, ["Vmap", "Grad"])
        with _compat.temporarily_clear_interpreter_stack():
            assert state() == (False, [])
        return x.sum()

    torch.vmap(torch.func.grad(inside))(torch.ones(2, 2))
    assert state() == (False, [])


@pytest.mark.parametrize("retain", [False, True])
def test_autograd(retain):
    seen = []

    class Probe(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(_compat.is_fwd_grad_enabled())
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            _compat.queue_callback(lambda: seen.append("after"))
            seen.append((_compat.current_autograd_node() is ctx, _compat.current_graph_task_id() != -1))
            seen.append(_compat.get_current_graph_task_keep_graph())
            return grad * 2

    x = torch.ones(2, requires_grad=True)
    x.register_hook(lambda grad: seen.append("leaf"))
    vars(_compat.FunctionBase)["apply"].__get__(None, Probe)(x).sum().backward(retain_graph=retain)
    assert seen == [False, (True, True), retain, "leaf", "after"]
    assert (_compat.is_fwd_grad_enabled(), _compat.current_graph_task_id()) == (True, -1)


def test_the_engine_takes_edges_and_a_tensor_tells_its_hooks():
    x, unused = torch.ones(2, requires_grad=True), torch.ones(1, requires_grad=True)
    y = x * 3
    assert not _compat.backward_hooks(y)
    y.register_hook(torch.neg)
    assert _compat.backward_hooks(y)
    output, *inputs = map(torch.autograd.graph.get_gradient_edge, (y, x, unused))
    found = _compat.engine_run_backward((output,), (x.detach(),), False, False, (*inputs,), True, accumulate_grad=False)
    assert (found[0].tolist(), found[1], x.grad) == ([-3, -3], None, None)


def test_leaving_inference_mode_switches_autograd_on():
    x = torch.ones(2, requires_grad=True)
    with torch.inference_mode():
        with _compat.InferenceMode(False):
            assert (x * 2).requires_grad
        assert (x * 2).is_inference()


def test_a_set_of_dispatch_keys_is_a_set_of_bits():
    cpu = _compat.DispatchKeySet(_compat.DispatchKey.CPU)
    more = cpu.add(_compat.DispatchKey.Python)
    assert (cpu.raw_repr() & ~more.raw_repr(), more.raw_repr() & ~cpu.raw_repr() != 0) == (0, True)


def test_dynamo_can_be_kept_out_of_a_function():
    hidden = _compat.disable_dynamo(lambda x: x + torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: hidden(x), backend="eager")(torch.zeros(1)).item() == 0


def test_saved_tensor_hooks():
    with torch.autograd.graph.saved_tensors_hooks(torch.neg, torch.abs):
        hooks = _compat.top_saved_tensors_default_hooks(True)
        _compat.pop_saved_tensors_default_hooks()
        assert not _compat.top_saved_tensors_default_hooks(True)
        _compat.push_saved_tensors_default_hooks(*hooks)
        assert _compat.top_saved_tensors_default_hooks(True) == (torch.neg, torch.abs)


def test_autocast():
    x = torch.ones(2, 2)
    assert not _compat.is_any_autocast_enabled()
    with torch.autocast("cpu"):
        assert _compat.is_any_autocast_enabled()
        with _compat.DisableAutocast():
            assert (x @ x).dtype == torch.float32


@pytest.mark.parametrize("value", [True, False])
def test_switches(value):
    try:
        _compat.set_deterministic_algorithms(value, warn_only=False)
        _compat.set_mkldnn_enabled(value)
        assert _compat.get_deterministic_algorithms() is torch.are_deterministic_algorithms_enabled() is value
        assert _compat.get_mkldnn_enabled() is torch.backends.mkldnn.enabled is value
    finally:
        _compat.set_deterministic_algorithms(False, warn_only=False)
        _compat.set_mkldnn_enabled(True)


class Noting:
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.seen.append(op.overloadpacket.__name__)
        return _compat.unwrapped(op)(*args, **kwargs or {})


def test_dispatch_modes():
    x, plain = torch.ones(2), Noting()
    _compat.push_on_torch_dispatch_stack(plain)  # an object of any class
    try:
        assert _compat.len_torch_dispatch_stack() == 1
        x.neg()
    finally:
        _compat.pop_torch_dispatch_stack(None)
    with type("Mode", (Noting, _compat.TorchDispatchMode), {})() as mode:
        x.cos()
        for hidden in (_compat.no_dispatch, _compat.disable_current_modes):
            with hidden():
                x.sin()
    assert (plain.seen, mode.seen, _compat.len_torch_dispatch_stack()) == (["neg"], ["cos"], 0)


def test_function_modes():
    with torch.device("meta"):
        assert (_compat.len_torch_function_stack(), torch.ones(1).is_meta) == (1, True)
        with _compat.DisableTorchFunction():
            assert torch.ones(1).is_cpu
        with _compat.pop_mode_temporarily() as mode:
            assert torch.ones(1).is_cpu
        assert _compat.get_current_function_mode_stack() == [mode]


def test_dispatch_keys():
    x = torch.ones(2, 2)
    with ThreadPoolExecutor(1) as pool:
        asked = _compat.dispatch_tls_local_include_set, _compat.dispatch_tls_local_exclude_set
        defaults = [pool.submit(ask).result() for ask in asked]
    with torch.autocast("cpu"), _compat.ForceDispatchKeyGuard(*defaults):
        assert (x @ x).dtype == torch.float32
    for excluded in (True, False):
        with _compat.SetExcludeDispatchKeyGuard(_compat.DispatchKey.ADInplaceOrView, excluded):
            assert _compat.is_view(x[0]) is not excluded


def test_tensors():
    x = _compat.empty_strided_cpu((2, 3), (1, 2), torch.int8)
    assert (x.shape, x.stride(), x.dtype) == ((2, 3), (1, 2), torch.int8)
    storage = _compat.address(x.untyped_storage())
    users, view = _compat.storage_Use_Count(storage), x[1]
    assert _compat.storage_Use_Count(storage) == users + 1
    assert (_compat.address(view.untyped_storage()), _compat.is_view(view.detach())) == (storage, False)
    assert _compat.address(view) != _compat.address(x)
    assert _compat.tree_leaves({"a": [1, (2,)]}) == [1, 2]


def test_assertions():
    _compat.assert_async(torch.tensor(True), "unsaid")
    with pytest.raises(RuntimeError, match="said"):
        _compat.assert_async(torch.tensor(False), "said")
    with pytest.raises(RuntimeError):
        _compat.check(False)


@needs_gpu
def test_cuda():
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        assert _compat.cuda_getCurrentRawStream(_compat.cuda_getDevice()) == stream.cuda_stream
        assert _compat.empty_strided_cuda((2, 3), (1, 2), torch.int8).get_device() == torch.cuda.current_device()
        _compat.cuda_sleep(200_000_000)
        assert not stream.query()
    stream.synchronize()


def test_products():
    a, b = torch.randint(-9, 9, (2, 32, 32), dtype=torch.int8)
    assert torch.equal(_compat.int_mm(a, b), a.int() @ b.int())
    half, (left, right) = torch.full((1, 1), 0.5), (m.to(torch.float8_e4m3fn) for m in (a, b))
    assert torch.equal(
        _compat.scaled_mm(left, right.T, half, half, None, None, torch.float32), a.float() @ b.float().T / 4
    )
    x, weights = a.bfloat16().sign(), torch.stack([b, -b]).bfloat16().sign()
    found = _compat.grouped_mm(x, weights, torch.tensor([8, 32], dtype=torch.int32))
    assert torch.equal(found, torch.cat([x[:8] @ weights[0], x[8:] @ weights[1]]))


def test_attention():
    """The GPU's kernels are graded like any other. Here: the order of the parameters that are passed by position."""
    q, k, v = torch.randn(3, 1, 2, 8, 16)
    found = _compat.scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True, scale=0.5)[0]
    torch.testing.assert_close(found, F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.5))
    lengths, tail = "cum_seq_q cum_seq_k max_q max_k dropout_p is_causal", "compute_log_sumexp dropout_p is_causal"
    for op, expected in [
        (_compat.scaled_dot_product_flash_attention, "query key value dropout_p is_causal"),
        (_compat.scaled_dot_product_efficient_attention, f"query key value attn_bias {tail}"),
        (_compat.scaled_dot_product_cudnn_attention, f"query key value attn_bias {tail}"),
        (_compat.flash_attention_forward, f"query key value {lengths} return_debug_mask"),
        (_compat.flash_attention_backward, f"grad_out query key value out logsumexp {lengths} rng_state unused"),
        (
            _compat.efficient_attention_forward,
            "query key value bias cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k dropout_p custom_mask_type",
        ),
    ]:
        names = [argument.name for argument in getattr(torch.ops.aten, op.__name__).default._schema.arguments]
        assert " ".join(names).startswith(expected)


def test_fake_tensors():
    with _compat.FakeTensorMode(), _compat.enable_python_dispatcher():
        x = torch.ones(2, 3).sum(0)
    assert (type(x), x.shape) == (_compat.FakeTensor, (3,))
    assert (_compat.is_fake(x), _compat.is_fake(torch.ones(1))) == (True, False)
    seen = []

    def note(x):
        seen.append((type(x), _compat.is_fake(x)))
        return x + 1

    from functorch.compile import aot_function, nop

    aot_function(note, nop)(torch.ones(1))
    assert seen[0] == (_compat.FunctionalTensor, True)


def test_dynamo():
    seen, graphs, comptime, graph_break = [], [], _compat.comptime, _compat.graph_break

    def while_tracing(context):
        assert isinstance(context, _compat.ComptimeContext)
        assert _compat.TracingContext.try_get() is _compat.TracingContext.get()
        with _compat.tracing(None):
            assert _compat.TracingContext.try_get() is None
        seen.append(type(context.get_local("x").as_proxy().node.meta["example_value"].shape[0]))
        if len(seen) == 1:
            _compat.InstructionTranslator.current_tx().speculation_log.clear()
            raise _compat.RestartAnalysis(restart_reason="once")

    def run(x):
        comptime(while_tracing)
        x = x + 1
        graph_break(msg="here")
        return x * 2

    _compat.maybe_mark_dynamic(x := torch.ones(4), 0)
    with _compat.config.patch(recompile_limit=256):
        assert _compat.config.recompile_limit == 256
        torch.compile(run, backend=lambda graph, inputs: graphs.append(graph) or graph)(x)
    assert (set(seen), len(seen) > 1, len(graphs)) == ({torch.SymInt}, True, 2)
    assert _compat.config.error_on_nested_jit_trace in (True, False)


def test_a_whole_graph_raises_at_the_recompile_limit():
    compiled = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True)
    with _compat.config.patch(recompile_limit=0), pytest.raises(_compat.FailOnRecompileLimitHit):
        compiled(torch.ones(1))


def test_inductor():
    """`tests/test_inductor.py` runs them."""
    _, _, inner, *_ = parameters = inspect.signature(_compat.compile_fx).parameters
    assert (parameters[inner].default, "config_patches" in parameters) == (_compat.compile_fx_inner, True)
    assert "max_autotune" in _compat.list_options()
    with _compat.functorch_config.patch(donated_buffer=False):
        assert _compat.functorch_config.donated_buffer is False


def test_the_default_store():
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # a group that opens no socket
    torch.distributed.init_process_group("fake", store=(store := torch.distributed.HashStore()), rank=0, world_size=1)
    try:
        _compat.get_default_store().set("key", "value")
        assert store.num_keys() >= 1
    finally:
        torch.distributed.destroy_process_group()


def test_modules():
    assert issubclass(torch.nn.BatchNorm2d, _compat.NormBase)
    assert issubclass(torch.nn.InstanceNorm1d, _compat.NormBase)


def test_what_the_patch_needs():
    assert _compat.scaled_dot_product_attention is F.scaled_dot_product_attention
    narrow = torch.zeros(3, dtype=torch.bfloat16)
    _compat.foreach_copy_(narrow.split([1, 2]), [torch.ones(1), torch.full((2,), 2.0)])
    assert narrow.tolist() == [1, 2, 2]
    with torch.autograd.forward_ad.dual_level():
        assert _compat.is_in_dual_level()
    assert not _compat.is_in_dual_level()


def test_a_size_that_depends_on_data_breaks_no_graph():
    @torch.library.custom_op("popcorn_tests::positive", mutates_args=())
    def positive(x: torch.Tensor) -> torch.Tensor:
        return x[x > 0]

    positive.register_fake(lambda x: x.new_empty(_compat.unbacked_size(2)))
    graphs = []
    total = torch.compile(lambda x: positive(x + 1).sum(), backend=lambda graph, _: graphs.append(graph) or graph)
    assert [total(torch.tensor(x)).item() for x in ([1, 2, 3], [1, -5, 3])] == [9, 6]
    assert len(graphs) == 1


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks(kind):
    module = torch.nn.Linear(1, 1)
    with getattr(module, f"register_{kind}_hook")(print):
        assert _compat.is_hooked(module, ())
        assert _compat.is_hooked(module, ("builtins",)) == ("backward" in kind)
    with getattr(torch.nn.modules.module, f"register_module_{kind}_hook")(print):
        assert (sum(map(len, _compat.GLOBAL_HOOKS)), _compat.is_hooked(module, ("builtins",))) == (1, True)
    assert not _compat.is_hooked(module, ())


def test_the_members_of_a_module():
    model = torch.nn.Sequential(linear := torch.nn.Linear(1, 1, bias=False), norm := torch.nn.BatchNorm1d(1))
    assert _compat.children_of(model) == {"0": linear, "1": norm}
    assert _compat.descendants([model]) == list(model.modules())
    assert _compat.parameters_of(linear) == {"weight": linear.weight, "bias": None}
    assert _compat.buffers_of(norm).keys() == dict(norm.named_buffers()).keys()


def test_a_module_hears_of_new_buffers():
    watcher, seen = _compat.BufferWatcher(), []
    watcher.register_buffer("table", torch.ones(1))
    watcher.buffers_replaced = lambda: seen.append(watcher.table.dtype)
    torch.nn.Sequential(watcher).float().double().to_empty(device="cpu")
    assert seen == [torch.float64] * 2


def test_wrappers():
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import FullyShardedDataParallel, _common_utils

    module = torch.nn.Linear(1, 1)
    wrappers = torch.compile(module, backend="eager"), checkpoint_wrapper(module)
    children = [name for wrapper in wrappers for name, _ in wrapper.named_children()]
    assert (*children, _common_utils.FSDP_WRAPPED_MODULE) == _compat.WRAPPED_CHILDREN
    classes = *map(type, wrappers), FullyShardedDataParallel
    assert all(cls.__module__.startswith(_compat.WRAPPER_PACKAGES) for cls in classes)
    assert children[0] == _compat.COMPILED_CHILD
    module.compile(backend="eager")
    assert _compat.COMPILED_CALL in vars(module)


def test_a_nodes_gradients_and_backward():
    def function(factor):
        passes = {"forward": lambda ctx, x: x + 0, "backward": lambda ctx, grad: grad * factor}
        return type("Scale", (torch.autograd.Function,), {name: staticmethod(f) for name, f in passes.items()})

    y = function(2).apply(x := torch.ones(3, dtype=torch.float64, requires_grad=True))
    assert [(found.shape, found.dtype) for found in _compat.input_metadata(y.grad_fn)] == [([3], torch.float64)]
    vars(y.grad_fn)[_compat.FORWARD_CLASS] = function(5)
    y.sum().backward()
    assert x.grad.tolist() == [5] * 3
    before = _compat.version_of(y)
    assert _compat.version_of(y.add_(1)) == before + 1


def test_settings():
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.experimental import implicit_replication

    def state():
        return _compat.replicates_implicitly(DTensor), getattr(torch.autograd.forward_ad, _compat.DUAL_LEVEL)

    assert state() == (False, -1)
    with implicit_replication(), torch.autograd.forward_ad.dual_level():
        assert state() == (True, 0)
    before = _compat.validate_args
    for value in (not before, before):
        torch.distributions.Distribution.set_default_validate_args(value)
        assert _compat.validate_args is value


def test_dynamo_traces_names_before_their_first_use_and_runs_marked_functions_once(monkeypatch):
    monkeypatch.delitem(vars(_compat), "assert_async", raising=False)
    calls = []

    @_compat.at_trace_time
    def factor():
        calls.append(None)
        return 3

    def run(x):
        _compat.assert_async(x.all(), "said")
        return x * factor()

    compiled = torch.compile(run, backend="eager", fullgraph=True)
    assert ([compiled(torch.ones(1)).item() for _ in range(2)], len(calls)) == ([3, 3], 1)


def test_tritons_allocator():
    pytest.importorskip("triton")

    def in_a_new_context():
        assert isinstance(_compat.allocator.get(), _compat.NullAllocator)
        _compat.set_allocator(print)
        assert _compat.allocator.get() is print

    contextvars.Context().run(in_a_new_context)


def test_triton():
    triton = pytest.importorskip("triton")
    assert _compat.triton_key().startswith(triton.__version__)
    assert _compat.triton_key.cache_info().currsize == 1


def is_private(name):
    return re.match(r"_[A-Za-z]", name) is not None


def private_uses(text):
    """Private names that are reached from an import of torch or Triton, and private attributes of torch's objects."""
    tree, libraries = ast.parse(text), set()
    for node in ast.walk(tree):
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            path = f"{getattr(node, 'module', '')}.{alias.name}".strip(".").split(".")
            if path[0] in ("torch", "triton"):
                libraries.add(alias.asname or alias.name.partition(".")[0])
                if any(map(is_private, path)):
                    yield node.lineno, ".".join(path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            root = re.match(r"\w*", written := ast.unparse(node))[0]
            if root in libraries or (node.attr in ATTRIBUTES and written != f"self.{node.attr}"):
                yield node.lineno, written
        string = str(node.value) if isinstance(node, ast.Constant) else ""
        if string in ATTRIBUTES or re.fullmatch(r"(torch|triton)[\w.]*\._[A-Za-z][\w.]*", string):
            yield node.lineno, string


@pytest.mark.parametrize(
    "code",
    [
        "import torch._dynamo",
        "from torch.utils._pytree import tree_map",
        "from triton.runtime import _allocation",
        "import torch.distributed as dist; dist.distributed_c10d._world",
        "x._version",
        "getattr(module, '_forward_hooks')",
        "sys.modules.get('torch._dynamo')",
    ],
)
def test_private_names_are_recognised(code):
    assert len(list(private_uses(code))) == 1


def test_only_compat_uses_private_names():
    sources = set(Path(__file__).parents[1].glob("packages/*/src/**/*.py"))
    texts = {path: path.read_text("utf-8") for path in sources if path.name != "_compat.py"}
    assert [f"{path}:{line}: {name}" for path, text in texts.items() for line, name in private_uses(text)] == []
    assert set(_compat.NAMES) - set(re.findall(r"\w+", "".join(texts.values()))) == set()


def test_context_parallel_and_pending_collectives(tmp_path):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor.experimental import context_parallel

    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        mesh = DeviceMesh("cpu", [0])
        with context_parallel(mesh, buffers=[torch.ones(1, 4)], buffer_seq_dims=[1]):
            assert _compat.context_parallel_mesh(torch.nn.functional.scaled_dot_product_attention) is mesh
            assert torch.nn.functional.scaled_dot_product_attention.__module__ == _compat.CONTEXT_PARALLEL
            assert _compat.is_load_balanced() is True
        pending = torch.distributed._functional_collectives.all_reduce(torch.ones(2), "sum", mesh)
        assert (type(pending).__name__, type(pending.wait())) == (_compat.PENDING_COLLECTIVE, torch.Tensor)
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.parametrize("fullgraph", [False, True])
def test_whether_a_graph_may_break(fullgraph):
    torch.compiler.reset()
    compiled = torch.compile(lambda x: x + _compat.may_break_graph(), backend="eager", fullgraph=fullgraph)
    assert compiled(torch.zeros(())) == (not fullgraph)
