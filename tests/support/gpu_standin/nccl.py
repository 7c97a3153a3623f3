"""The "nccl" backend: gloo on host copies, with the streams and the refusals of torch's ProcessGroupNCCL."""

import ctypes
from collections import defaultdict
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import nccl_rules
from tests.support.gpu_standin.checks import DEVICES, TAG, Checker, Use

# For each method of a process group, what it does with its leading arguments: read, write, or both ("x").
_METHODS = {
    **dict.fromkeys(["allreduce", "allreduce_coalesced", "broadcast", "reduce"], "x"),
    **dict.fromkeys(
        ["allgather", "all_gather_single", "all_gather_single_coalesced", "_allgather_base", "gather"], "wr"
    ),
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_single", "reduce_scatter_single_coalesced", "scatter"], "wr"),
    **dict.fromkeys(["_reduce_scatter_base", "alltoall", "all_to_all_single", "alltoall_base"], "wr"),
    "send": "r",
    "recv": "w",
    "barrier": "",
}
_PARTITIONED = {
    **dict.fromkeys(["all_gather_single", "_allgather_base"], "all_gather"),
    **dict.fromkeys(["reduce_scatter_single", "_reduce_scatter_base"], "reduce_scatter"),
    **dict.fromkeys(["all_to_all_single", "alltoall_base"], "all_to_all"),
}
_kept = []  # Backends, whose Python half torch would drop, and libraries.
_unwaited = set()  # As in torch, a collective holds its tensors until it is waited for.


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        def __init__(self, is_high_priority_stream=False):
            self._timeout = c10d.default_pg_nccl_timeout

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)
        self.on_host = dist.ProcessGroup(store, rank, size)
        self.on_host._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self)
        self.on_host._set_default_backend(dist.ProcessGroup.BackendType.GLOO)
        self.streams = {}
        self.has_communicator = False
        _kept.append(self)


class Work(dist.Work):
    def __init__(self, checker, on_gloo, results, stream, tensors):
        super().__init__()
        self._checker, self._on_gloo, self._results, self._held = checker, on_gloo, results, tensors
        self._event, self._device = checker.record(stream), stream % DEVICES
        for use, _, _ in results:
            checker.blocks[use.base].arriving[self._deliver] = use
        _unwaited.add(self)

    def _deliver(self):
        """Really wait for the other ranks. This orders nothing: it only keeps the values right."""
        on_gloo, results, self._on_gloo, self._results = self._on_gloo, self._results, None, []
        for use, _, _ in results:
            self._checker.blocks[use.base].arriving.pop(self._deliver, None)
        if on_gloo is not None:
            on_gloo.wait()
        with torch.inference_mode():  # The collective may have been started in it.
            for _, target, result in results:
                target.copy_(result.view(target.shape))

    def wait(self, timeout=None):
        self._deliver()
        self._checker.wait(self._checker.native.stream_of(self._device) * DEVICES + self._device, self._event)
        self._held = None
        _unwaited.discard(self)
        return True

    def is_completed(self):
        self._deliver()
        self._checker.host_sees(self._event)
        return True


def _use(tensor: torch.Tensor, written: bool) -> Use:
    span = tensor.numel() and 1 + sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    base = tensor.untyped_storage().data_ptr()
    start = base + tensor.storage_offset() * tensor.itemsize
    return Use(base, start, start + span * tensor.itemsize, written, tensor.device.index)


def _host_view(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    use = _use(tensor, False)
    memory = (ctypes.c_char * (use.end - use.start)).from_address(use.start & ~TAG)
    return torch.frombuffer(memory, dtype=tensor.dtype).as_strided(tensor.shape, tensor.stride())


def _collective(checker: Checker, name: str, roles: str, original):
    def call(group, *args, **named):
        tensors = [(tensor, role) for role, arg in zip(roles, args, strict=False) for tensor in tree_leaves(arg)]
        has_cuda = torch.device("cuda") in group._device_types
        backend = group._get_backend(torch.device("cuda")) if has_cuda else None
        if not isinstance(backend, ProcessGroupNCCL) or (tensors and not any(tensor.is_cuda for tensor, _ in tensors)):
            return original(group, *args, **named)  # torch itself refuses host tensors, unless the group has gloo too.
        backend.has_communicator |= name not in ("send", "recv")  # Outside a batch, these make one for their pair.
        if name == "barrier":
            work = original(backend.on_host)
            checker.counts["collectives"] += 1
            checker.sync_stream(checker.native.current(), "barrier")
            return work
        for tensor, role in tensors:
            if tensor.device != tensors[0][0].device:
                raise ValueError("Tensors must be CUDA and dense, and on one device")
            if not tensor.is_contiguous() and not (role == "w" and name in ("allgather", "gather")):
                raise ValueError("Tensors must be contiguous")
            if tensor.dtype in nccl_rules.UNSUPPORTED_DTYPES:
                raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
        if name in _PARTITIONED:
            part, whole = sorted(args[:2], key=torch.numel)
            nccl_rules.check_in_place(_PARTITIONED[name], whole, part, group.rank())
        args, device = list(args), tensors[0][0].device.index
        options = named.get("opts") or args[-1]
        if name == "broadcast" and getattr(options, "rootRank", None) == group.rank():
            tensors = [(tensor, "r") for tensor, _ in tensors]
        stream = current = checker.native.stream_of(device) * DEVICES + device
        if getattr(options, "asyncOp", True):
            peer = None
            if name in ("send", "recv"):
                peer, args[2:] = args[1], [0]  # Tags are ignored.
            stream = backend.streams.setdefault((peer, device), checker.native.new_stream() * DEVICES + device)
            checker.wait(stream, checker.record(current))
        checker.launch(stream, name, [_use(tensor, role != "r") for tensor, role in tensors])
        checker.counts["collectives"] += 1
        sizes = defaultdict(int)
        for tensor, role in tensors:
            sizes[role] += tensor.nbytes
        checker.counts["collective bytes"] += max(sizes.values())

        # NCCL ignores the shapes of these.
        is_flat = name.lstrip("_").startswith(("all_gather_single", "allgather_base", "reduce_scatter_"))
        on_host = lambda tensor: _host_view(tensor).reshape(-1 if is_flat else tensor.shape).clone()  # noqa: E731
        args[: len(roles)] = tree_map_only(torch.Tensor, on_host, args[: len(roles)])
        copies = tree_leaves(args[: len(roles)])
        if hasattr(options, "reduceOp") and options.reduceOp == dist.ReduceOp.AVG:
            options.reduceOp = dist.ReduceOp.SUM
            for copy in copies:
                copy.div_(group.size())
        written = [
            (tensor, copy)
            for (tensor, role), copy in zip(tensors, copies, strict=True)
            if role != "r" and tensor.numel()
        ]
        results = [(_use(tensor, True), _host_view(tensor), copy) for tensor, copy in written]
        work = Work(checker, original(backend.on_host, *args, **named), results, stream, tensors)
        if stream == current:
            work.wait()
        return work

    return call


def _batch(original):
    def batch_isend_irecv(operations):
        group = operations[0].group
        backend = group._get_backend(operations[0].tensor.device)
        if isinstance(backend, ProcessGroupNCCL) and not backend.has_communicator:
            nccl_rules.check_first_call(group.rank(), [each.group_peer for each in operations], group.size())
            backend.has_communicator = True
        return original(operations)

    return batch_isend_irecv


def install(checker: Checker) -> None:
    c10d._NCCL_AVAILABLE, c10d.default_pg_nccl_timeout = True, timedelta(minutes=10)
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    for name, roles in _METHODS.items():
        if original := getattr(dist.ProcessGroup, name, None):
            setattr(dist.ProcessGroup, name, _collective(checker, name, roles, original))
    dist.batch_isend_irecv = c10d.batch_isend_irecv = _batch(c10d.batch_isend_irecv)

    # DTensor's collectives call the backend from C++.
    def group_of(name):
        return c10d._resolve_process_group(name) if isinstance(name, str) else name

    def all_reduce(tensor, operation, group):
        result = tensor.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(result, getattr(dist.ReduceOp, operation.upper()), group_of(group))
        return result

    def all_gather_into_tensor(tensor, size, group):
        result = tensor.new_empty(size * tensor.shape[0], *tensor.shape[1:])
        dist.all_gather(list(result.tensor_split(size)), tensor.contiguous(), group_of(group))
        return result

    _kept.append(library := torch.library.Library("_c10d_functional", "IMPL"))
    for function in all_reduce, all_gather_into_tensor:
        library.impl(function.__name__, function, "CUDA")
