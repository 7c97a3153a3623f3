"""Each private name of torch behaves as the library expects. A new release of torch that changes one fails here."""

import copy
import warnings
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.autograd import forward_ad
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from dsbackend import _torch_private as private
from tests.support.ranks import run_on_ranks


@pytest.mark.parametrize(("recursive", "expected"), [(True, ["sin", "cos"]), (False, ["sin", "exp", "cos"])])
def test_a_disabled_function_breaks_the_graph_and_is_not_compiled(recursive, expected):
    def inner(x):
        return x.exp()

    def record(graph, inputs):
        traced.extend(node.target for node in graph.graph.nodes if node.op == "call_method")
        return graph

    traced = []
    disabled = private.compiler_disabled(lambda x: inner(x.tan()), recursive)
    torch.compiler.reset()
    x = torch.ones(2)
    assert torch.equal(torch.compile(lambda x: disabled(x.sin()).cos(), backend=record)(x), x.sin().tan().exp().cos())
    assert traced == expected


def test_a_group_is_added_as_by_torchs_method():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.5)
    private.add_param_group(optimizer, {"params": nn.Parameter(torch.ones(1))})
    assert [(len(group["params"]), group["lr"]) for group in optimizer.param_groups] == [(1, 0.5)] * 2


def record_a_collective():
    group = dist.new_group(backend="gloo")
    before = private.count_collectives(group)
    dist.all_reduce(torch.ones(1), group=group)
    last = private.dump_flight_recorders(with_entries=True)[-1]["entries"][-1]
    summary = private.dump_flight_recorders(with_entries=False)[-1]
    assert (last["profiling_name"], last["process_group"][0]) == ("gloo:all_reduce", group.group_name)
    assert "entries" not in summary and summary["pg_status"][str(last["pg_id"])]["last_enqueued_collective"] == "1"
    return private.count_collectives(group) - before


@pytest.mark.skipif(torch.__version__ < "2.8", reason="Gloo has no flight recorder yet.")
def test_a_collective_is_counted_and_is_in_the_flight_recorder():
    assert run_on_ranks(record_a_collective) == [1, 1]


def test_trees_are_walked_and_rebuilt():
    tree = {"a": (torch.ones(1), 2), "b": [None]}
    leaves, structure = private.tree_flatten(tree)
    assert leaves == private.tree_leaves(tree) == [torch.ones(1), 2, None]
    assert private.tree_unflatten([1, 2, 3], structure) == {"a": (1, 2), "b": [3]}
    assert private.tree_map(type, tree) == {"a": (torch.Tensor, int), "b": [type(None)]}
    assert private.tree_map_only(torch.Tensor, len, tree) == {"a": (1, 2), "b": [None]}


def test_dense_tensors_are_flattened_and_restored():
    tensors = [torch.rand(2, 3), torch.rand(4)]
    flat = private.flatten_dense_tensors(tensors)
    assert flat.shape == (10,)
    assert all(map(torch.equal, private.unflatten_dense_tensors(flat, tensors), tensors))


def test_attention_on_a_cpu_runs_the_operator_that_we_count():
    query = torch.rand(1, 2, 4, 8)
    with FlopCounterMode(display=False, custom_mapping={private.cpu_flash_attention: lambda *_, **__: 7}) as counter:
        nn.functional.scaled_dot_product_attention(query, query, query)
    assert counter.get_total_flops() == 7


def test_attention_on_a_cpu_gives_its_log_sum_exp_and_takes_it_back():
    """tests/parallel/sequence/test_ring.py does the same for CUDA's kernels."""
    key_heads = 1 if private.CPU_FLASH_TAKES_GROUPED_HEADS else 2
    query, key, value = inputs = [torch.rand(1, heads, 4, 8, requires_grad=True) for heads in (2, key_heads, key_heads)]
    out, lse = private.cpu_flash_attention(*inputs, scale=1.0)
    wanted = (query @ key.mT).softmax(-1) @ value
    torch.testing.assert_close((out, lse), (wanted, (query @ key.mT).logsumexp(-1)))
    grads = private.cpu_flash_attention_backward(out, *inputs, out, lse, 0.0, False, scale=1.0)
    torch.testing.assert_close(grads, torch.autograd.grad(wanted, inputs, out))


def test_a_cast_dispatches_as_the_operator_that_we_expect():
    tensor = torch.ones(1)
    counts = {private.copying_cast.overloadpacket: lambda *_, **__: 7}
    with FlopCounterMode(display=False, custom_mapping=counts) as counter:
        tensor.half()
    assert counter.get_total_flops() == 7


def test_tensors_are_zeroed_together():
    tensors = [torch.ones(2), torch.ones(3).half()]
    private.zero_all(tensors)
    assert not any(tensor.any() for tensor in tensors)


def test_subclass_dispatch_can_be_turned_off():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_, **__):
            return "dispatched"

    tensor = torch.ones(3).as_subclass(Loud)
    assert tensor.numel() == "dispatched"
    with private.without_subclass_dispatch():
        assert tensor.numel() == 3


def test_a_wrapper_subclass_sees_operators_and_does_not_wrap_their_results():
    class Lazy(torch.Tensor):
        __torch_function__ = private.disabled_torch_function

        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return torch.full(args[0].shape, 5.0)

    result = private.make_wrapper_subclass(Lazy, torch.Size([2]), torch.float32, torch.device("cpu")).neg()
    assert type(result) is torch.Tensor
    assert result.tolist() == [5, 5]


def test_views_share_a_version_and_know_their_base():
    tensor = torch.zeros(4)
    view, before = tensor[1:], private.version_of(tensor)
    with private.preserve_version_counter(tensor):
        tensor.add_(1)
    assert private.version_of(tensor) == before
    view.add_(1)
    assert private.version_of(tensor) > before
    assert private.base_of(view) is tensor
    assert private.base_of(tensor) is None


def test_a_storage_keeps_its_id_without_memory():
    tensor = torch.zeros(4)
    view = tensor[1:]
    tensor.untyped_storage().resize_(0)
    assert private.storage_id(view) == private.storage_id(tensor) != private.storage_id(torch.zeros(0))


@pytest.mark.parametrize("share", [lambda t: t[1:], lambda t: t.detach(), lambda t: t.data])
def test_every_tensor_on_a_storage_is_counted(share):
    tensor = torch.zeros(4)
    alone = private.storage_use_count(tensor)
    other = share(tensor)
    assert private.storage_use_count(tensor) == alone + 1
    assert not private.is_sole_user_of_storage(tensor)
    assert not private.is_sole_user_of_storage(other)
    del other
    assert private.is_sole_user_of_storage(tensor)


def test_no_tensor_seems_alone_if_views_are_not_counted(monkeypatch):
    monkeypatch.setattr(private, "storage_use_count", lambda _tensor: 2)
    monkeypatch.setattr(private, "_SOLE_USE_COUNT", private._calibrate_use_count())
    assert not private.is_sole_user_of_storage(torch.zeros(1))


def test_storages_swap_their_memory_where_torch_can():
    assert private.CAN_SWAP_STORAGE_MEMORY or torch.__version__ < "2.13"
    if private.CAN_SWAP_STORAGE_MEMORY:
        full, empty = torch.ones(4), torch.zeros(4)
        view = empty[2:]
        empty.untyped_storage().resize_(0)
        private.swap_storage_memory(full, empty)
        assert view.tolist() == [1, 1]
        assert full.untyped_storage().nbytes() == 0


def test_a_storage_can_show_a_part_of_another():
    if private.CAN_SWAP_STORAGE_MEMORY:
        full, part = torch.arange(8.0), torch.zeros(4)
        view, alone = part[2:], private.storage_use_count(full)
        private.alias_storage_memory(part, full[4:])
        full.neg_()
        private.swap_storage_memory(part.clone(), part)
        full.zero_()
        assert view.tolist() == [-6, -7]
        assert private.storage_use_count(full) == alone


def test_a_node_shows_the_tensors_that_it_has_saved():
    view = torch.ones(2, 2, requires_grad=True).t()
    loss = (product := torch.ones(2, 2, requires_grad=True) @ view).sum()
    if hasattr(torch._C._autograd.SavedTensor, "data"):
        assert any(saved is view for saved in private.saved_tensors_of(product.grad_fn))
    loss.backward()
    assert private.saved_tensors_of(product.grad_fn) == []


def test_nodes_are_numbered_in_order():
    first = private.next_sequence_number()
    early = torch.ones(1, requires_grad=True).exp()
    late = early.exp()
    assert first == private.sequence_number_of(early.grad_fn) < private.sequence_number_of(late.grad_fn)


def test_a_hook_can_look_into_its_backward():
    leaf, seen = torch.ones(1, requires_grad=True), []
    used, unused = leaf.exp(), leaf.sin()
    loss = used.sum()

    def look(_grad):
        private.call_at_end_of_backward(lambda: seen.append(leaf.grad is not None))
        seen.append(private.current_graph_task_id() >= 0)
        seen.append([private.will_engine_execute_node(tensor.grad_fn) for tensor in (used, unused)])

    loss.register_hook(look)
    loss.backward()
    assert seen == [True, [True, False], True]
    assert private.current_graph_task_id() == -1


def test_a_hook_on_a_leaf_finds_the_node_that_accumulates():
    leaf, nodes = torch.ones(1, requires_grad=True), []
    leaf.register_hook(lambda _grad: nodes.append(private.current_autograd_node()))
    leaf.sum().backward()
    torch.autograd.grad(leaf.sum(), leaf)
    assert [node.variable is leaf for node in nodes] == [True, True]


def test_a_backward_that_fails_drops_its_callbacks():
    leaf, callback = torch.ones(1, requires_grad=True), mock.Mock()
    leaf.register_hook(lambda _grad: 1 / 0)
    loss = leaf.sum()
    loss.register_hook(lambda _grad: private.call_at_end_of_backward(callback))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    callback.assert_not_called()


def test_function_transforms_are_noticed():
    seen = [private.is_in_function_transform()]
    torch.func.vmap(lambda x: seen.append(private.is_in_function_transform()) or x)(torch.ones(2))
    with forward_ad.dual_level():
        seen.append(private.is_in_function_transform())
    assert seen == [False, True, True]


def test_tensor_hooks_are_listed():
    tensor = torch.ones(1, requires_grad=True)
    with tensor.register_hook(torch.neg):
        assert private.gradient_hooks(tensor) == [torch.neg]
    assert private.gradient_hooks(tensor) == []


def test_hooks_are_listed():
    module, before, after = nn.Linear(1, 1), mock.Mock(), mock.Mock()
    assert private.num_post_accumulate_grad_hooks(module.weight) == 0
    module.weight.register_post_accumulate_grad_hook(after)
    assert private.num_post_accumulate_grad_hooks(module.weight) == 1
    module.register_forward_hook(after)
    module.register_forward_pre_hook(before)
    assert private.forward_hooks(module) == [before, after]
    for register in module.register_full_backward_hook, module.register_full_backward_pre_hook:
        assert not private.has_backward_hooks(module)
        with register(after):
            assert private.has_backward_hooks(module)


def test_batch_and_instance_norms_have_one_base():
    kinds = nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm2d, nn.LayerNorm
    assert [issubclass(kind, private.NormWithRunningStats) for kind in kinds] == [True, True, True, False]


def test_attributes_are_read_from_the_modules_tables():
    class Watched(dict):
        def __getitem__(self, name):
            return "watched"

    module, child = nn.Linear(1, 1, bias=False), nn.ReLU()
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert list(private.own_parameters(module)) == ["weight", "bias"]
    assert private.own_buffers(module)["scratch"] is module.scratch
    assert private.non_persistent_buffer_names(module) == {"scratch"}
    private.set_own_parameters(module, Watched(private.own_parameters(module)))
    private.set_own_children(module, {"first": child, "second": child})
    assert module.weight == "watched"
    assert module.second is private.own_children(module)["second"] is child
    assert private.own_children(nn.Module.__new__(nn.Module)) == {}


def test_a_call_override_replaces_the_call_and_is_not_copied():
    module = nn.Identity()
    module.register_forward_hook(lambda _module, _args, output: output + 1)
    private.set_call_override(module, lambda x: 10 * private.default_call(module)(x))
    assert module(1) == 20
    twin = copy.deepcopy(module)
    assert private.call_override(twin) is None
    with mock.patch("torch.compile", return_value=abs):
        twin.compile()
    assert private.call_override(twin) is abs


def test_every_conversion_of_a_module_goes_through_the_converter():
    module, plain, converted = nn.Linear(1, 1), private.module_converter(), []
    private.set_module_converter(lambda module, *_, **__: converted.append(module) or module)
    try:
        module.to(torch.float64).half().to_empty(device="meta")
    finally:
        private.set_module_converter(plain)
    assert converted == [module] * 3
    assert module.weight.dtype == torch.float32


def test_a_state_dict_is_torchs_own_whatever_overrides_it():
    class Custom(nn.Sequential):
        def _load_from_state_dict(self, *_):
            pass

    model = Custom(nn.Linear(1, 1), nn.BatchNorm1d(1))
    model[0].register_state_dict_post_hook(lambda _module, state, prefix, _: state.update({f"{prefix}extra": 1}))
    expected = model.state_dict(keep_vars=True)
    model[1].state_dict = lambda **_: {}
    state = private.state_dict_without_overrides(model)
    assert list(state) == list(expected)
    assert all(state[name] is expected[name] for name in expected)
    assert state._metadata == expected._metadata
    assert [private.has_own_state_dict_loader(module) for module in model.modules()] == [True, False, False]


def test_step_hooks_are_noticed():
    from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

    optimizer = torch.optim.Adam([torch.ones(1)])
    assert all(callable(getattr(optimizer, name)) for name in private.OPTIMIZER_UPDATE_METHODS)
    own = optimizer.register_step_pre_hook, optimizer.register_step_post_hook
    for register in *own, register_optimizer_step_pre_hook, register_optimizer_step_post_hook:
        calls = []
        with register(hook := lambda *_, calls=calls: calls.append(1)):
            tables = (*private.step_hooks(optimizer), *private.step_hooks(None))
            assert [found for table in tables for found in table.values()] == [hook]
            with private.without_step_hooks(optimizer):
                optimizer.step()
            assert not calls
            optimizer.step()
            assert calls == [1]


def test_torch_leaves_a_marked_step_alone():
    class Marked(torch.optim.SGD):
        @private.runs_own_step_hooks
        def step(self):
            return "stepped"

    optimizer = Marked([torch.ones(1)])
    optimizer.register_step_pre_hook(lambda *_: pytest.fail("torch ran the hook"))
    assert optimizer.step() == "stepped"
    optimizer.step = step = lambda: None
    private.mark_as_scheduler_wrapper(step)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert optimizer.step is step


def test_several_version_counters_are_preserved():
    tensors = [torch.ones(1), torch.ones(1).add_(1)]
    with private.preserve_version_counters(tensors):
        torch._foreach_add_(tensors, 1)
    assert list(map(private.version_of, tensors)) == [0, 1]


def test_a_scheduler_accepts_our_word_that_the_optimizer_has_stepped():
    optimizer = torch.optim.SGD([torch.ones(1)], lr=1.0)
    assert not private.is_scheduler_wrapper(optimizer.step)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert private.is_scheduler_wrapper(optimizer.step)
    private.mark_as_stepped(optimizer)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        scheduler.step()
    assert private.last_learning_rates(scheduler) == [0.5]


def test_autograd_names_the_shape_that_an_emptied_parameter_had():
    """zero/stage3/runtime.py reads the shape from this text, to name the parameter."""
    param = nn.Parameter(torch.ones(2, 3))
    full_sized = param.sum()  # While it lives, autograd remembers the full shape.
    param.data = torch.empty(0)
    with pytest.raises(RuntimeError, match=r"got \[0\] but expected .*\[2, 3\]"):
        (param.sum() + full_sized).backward()


def ask_the_job():
    private.default_store().set(f"test/{dist.get_rank()}", str(dist.get_rank()))
    group = dist.new_group(backend="gloo", timeout=timedelta(seconds=77))
    other = int(private.default_store().get(f"test/{1 - dist.get_rank()}"))
    return private.default_process_group() is dist.group.WORLD, other, private.timeout_of(group).total_seconds()


def test_the_jobs_group_store_and_timeouts_are_found():
    assert run_on_ranks(ask_the_job) == [(True, 1, 77), (True, 0, 77)]


def test_a_call_waits_for_the_device_to_be_initialized():
    callback = mock.Mock()
    with mock.patch("torch.cuda.is_initialized", return_value=False), mock.patch("torch.cuda._queued_calls", []):
        private.call_when_initialized(torch.cuda, callback)
    callback.assert_not_called()
    with mock.patch("torch.cuda.is_initialized", return_value=True):
        private.call_when_initialized(torch.cuda, callback)
    callback.assert_called_once()


def test_a_subclass_can_ask_for_foreach_calls():
    calls = []

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            calls.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    private.allow_foreach(Watched)
    torch.nn.utils.get_total_norm([torch.ones(2).as_subclass(Watched)])
    assert torch._foreach_norm in calls


def test_a_loaders_worker_is_known_by_its_target(monkeypatch):
    def refuse(process):
        raise LookupError(process._target)

    monkeypatch.setattr("multiprocessing.process.BaseProcess.start", refuse)
    with pytest.raises(LookupError) as raised:
        iter(DataLoader([0], num_workers=1))
    assert private.is_loader_worker_loop(*raised.value.args)
    assert not private.is_loader_worker_loop(print)


def test_a_loaders_iterator_knows_its_length():
    iterator = iter(DataLoader(range(6), batch_size=2))
    assert isinstance(iterator, private.DataLoaderIterator)
    assert len(iterator) == 3


def test_a_storage_without_memory_raises_until_it_is_filled():
    flat = torch.ones(8)
    view = flat[2:]
    flat.untyped_storage().resize_(0)
    private.set_storage_error(flat, "It is gone.")
    if private.CAN_GUARD_STORAGE:
        with pytest.raises(RuntimeError, match="It is gone"):
            view.sum()
    private.set_storage_error(flat, None)
    flat.untyped_storage().resize_(32)
    flat.fill_(1)
    assert view.sum() == 6


@pytest.mark.parametrize("clip", [nn.utils.clip_grad_norm_, nn.utils.clip_grad_value_])
def test_clipping_can_be_wrapped_after_its_import(clip):
    bodies = []
    private.wrap_clipping(clip, lambda body: bodies.append(body) or (lambda *args: args))
    try:
        assert clip([], 3) == ([], 3)
    finally:
        private.wrap_clipping(clip, lambda _: bodies[0])


def test_an_operator_tells_which_arguments_it_writes_to():
    aten = torch.ops.aten
    assert private.written_arguments(aten.add_.Tensor) == ((0, "self"),)
    assert private.written_arguments(aten.mm.out) == ((2, "out"),)
    assert private.written_arguments(aten.view.default) == ()
    assert (0, "tensors") in private.written_arguments(torch.ops.c10d.allreduce_.default)


def test_tracing_is_noticed_where_tensors_are_fake():
    assert not private.is_tracing()
    with torch._subclasses.FakeTensorMode():
        assert private.is_tracing()


def test_a_marked_dimension_is_symbolic_in_the_first_graph():
    graphs = []
    function = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    for tensor in (torch.ones(2), torch.ones(3)):
        private.mark_dynamic(tensor, range(1))
        function(tensor)
    assert len(graphs) == 1


def test_the_compiler_has_our_settings_and_its_errors_for_a_graph_break():
    function = torch.compile(lambda: torch._dynamo.graph_break(), fullgraph=True, backend="eager")
    with private.compiler_settings(99), pytest.raises(private.graph_break_errors()):
        assert torch._dynamo.config.cache_size_limit == 99
        function()
    assert hasattr(torch._C._dynamo.eval_frame, "_set_lru_cache") or torch.__version__ < "2.10"


def test_the_cuda_attention_operators_take_our_arguments():
    """On the meta device. The ring's tests compare their values on a GPU."""
    inputs = [torch.empty(8, 2, 16, dtype=torch.bfloat16, device="meta")] * 3
    bounds = torch.empty(2, dtype=torch.int32, device="meta")
    settings = ((bounds, bounds, 8, 8), (-1, 0), 1.0)
    out, lse = private.varlen_flash_attention(*inputs, *settings)
    grads = private.varlen_flash_attention_backward((out, *inputs, out, lse), *settings)
    assert [each.shape for each in (out, *grads)] == [(8, 2, 16)] * 4

    inputs = [torch.empty(1, 2, 8, 16, device="meta")] * 3
    out, lse = private.efficient_attention(*inputs, None, True, 1.0)
    grads = private.efficient_attention_backward((out, *inputs, out, lse), None, True, 1.0)
    assert [each.shape for each in (lse, out, *grads)] == [(1, 2, 8), *[(1, 2, 8, 16)] * 4]


def test_a_dispatch_mode_sees_each_operator():
    seen = []

    class Noting(private.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator)
            return operator(*args, **kwargs or {})

    x = torch.ones(2)
    with Noting():
        x.sin()
    assert seen == [torch.ops.aten.sin.default]


@pytest.mark.skipif(torch.__version__ < "2.10", reason="It has no such setting.")
def test_the_oldest_graph_that_fits_is_the_one_that_runs():
    graphs, ran = [], []

    def backend(graph, _inputs):
        graphs.append(graph)
        return lambda *args: ran.append(graphs.index(graph)) or graph(*args)

    private.prefer_oldest_graph()
    function = torch.compile(lambda x: x * 3, backend=backend)
    for size in (2, 3, 2):  # The second graph fits every size.
        function(torch.ones(size))
    assert ran == [0, 1, 0]
