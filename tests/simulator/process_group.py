"""The device's NCCL or HCCL. The data goes over gloo, and the order of things is ProcessGroupNCCL's.

A group runs its calls in order. An async call runs on the group's own stream, after what the current stream has been
given so far, and holds its tensors until `wait`, which makes the then current stream wait.
"""

from concurrent import futures
from datetime import timedelta
from types import SimpleNamespace

import torch
import torch.distributed as dist

from tests.simulator import journal
from tests.simulator.session import settings


def register():
    if settings.flavour == "cuda":
        nccl = {"ProcessGroupNCCL": _NcclGroup, "default_pg_nccl_timeout": timedelta(minutes=10)}
        vars(dist.distributed_c10d).update(nccl, _NCCL_AVAILABLE=True)
    else:
        dist.Backend.register_backend("hccl", Group, devices=["npu"])
    dist.batch_isend_irecv = lambda p2p_op_list: p2p_op_list[0].group.batch(p2p_op_list)  # torch's needs a C++ group


class Work(dist.Work):
    def __init__(self, job, aborted, done, tensors):
        super().__init__()
        self._job, self._aborted, self._done, self._tensors = job, aborted, done, tensors

    def wait(self, timeout=None):
        # The next kernel will run at once, so the host waits in the stream's place. It is not counted as a sync.
        for ended in futures.wait([self._job, self._aborted], return_when=futures.FIRST_COMPLETED).done:
            ended.result()
        if self._done:
            self._done.wait(torch.accelerator.current_stream())
        self._tensors = None
        return True

    def is_completed(self):
        return self._job.done() and (not self._done or self._done.query())


class Group(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._wire = None if settings.hollow else _Gloo(store, rank, size, timeout)
        self._jobs, self._aborted = futures.ThreadPoolExecutor(1), futures.Future()
        self._stream, self._last_call = torch.Stream(settings.device_type), None

    def allreduce(self, tensors, opts):
        return self._launch("all_reduce", [], tensors, opts, opts.reduceOp.op)

    def broadcast(self, tensors, opts):
        return self._launch("broadcast", [], tensors, opts, opts.rootRank)

    def all_gather_single(self, output, input, opts):
        return self._all_gather([output], [input], opts)

    def reduce_scatter_single(self, output, input, opts):
        return self._reduce_scatter([output], [input], opts)

    def all_to_all_single(self, output, input, output_split_sizes, input_split_sizes, opts):
        return self._launch("all_to_all", [input], [output], opts, output_split_sizes, input_split_sizes)

    def allreduce_coalesced(self, tensors, opts):
        self._require_coalescing("allreduce_coalesced")
        return self.allreduce(tensors, opts)

    def all_gather_single_coalesced(self, outputs, inputs, opts):
        self._require_coalescing("all_gather_single_coalesced")
        return self._all_gather(outputs, inputs, opts)

    def reduce_scatter_single_coalesced(self, outputs, inputs, opts):
        self._require_coalescing("reduce_scatter_single_coalesced")
        return self._reduce_scatter(outputs, inputs, opts)

    # The names before torch 2.13.
    _allgather_base, allgather_into_tensor_coalesced = all_gather_single, all_gather_single_coalesced
    _reduce_scatter_base, reduce_scatter_tensor_coalesced = reduce_scatter_single, reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def batch(self, ops):
        sends, receives = ([op for op in ops if (op.op is dist.isend) == kind] for kind in (True, False))
        peers = [op.group_peer for op in sends], [op.group_peer for op in receives]
        return [self._launch("p2p", [op.tensor for op in sends], [op.tensor for op in receives], None, *peers)]

    def barrier(self, opts=None):
        work = self.allreduce([torch.zeros(1, device=settings.device_type)], dist.AllreduceOptions())
        work.wait()
        torch.accelerator.current_stream().synchronize()
        return work

    def abort(self):
        if not self._aborted.done():
            self._aborted.set_result(None)

    def _get_backend(self, device):
        return SimpleNamespace(
            supports_coalescing=settings.coalescing,
            supports_splitting=False,
            **({"abort_hccl_comm": lambda reason: self.abort()} if settings.flavour == "ascend" else {}),
        )

    def getBackendName(self):
        return "nccl" if settings.flavour == "cuda" else "hccl"

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    group_name = property(getGroupName)

    def _require_coalescing(self, call):
        if not settings.coalescing:
            raise RuntimeError(f"Backend {self.getBackendName()} does not support {call}")

    def _all_gather(self, wholes, pieces, opts):
        self._check_pieces("all_gather", wholes, pieces)
        return self._launch("all_gather", pieces, wholes, opts)

    def _reduce_scatter(self, pieces, wholes, opts):
        self._check_pieces("reduce_scatter", wholes, pieces)
        return self._launch("reduce_scatter", wholes, pieces, opts, opts.reduceOp.op)

    def _check_pieces(self, call, wholes, pieces):
        for whole, piece in zip(wholes, pieces, strict=True):
            if whole.numel() != piece.numel() * self.size():
                raise ValueError(f"{call}: {self.size()} pieces of {piece.numel()} do not make {whole.numel()}")
            offsets = (tensor.storage_offset() * tensor.itemsize for tensor in (whole, piece))
            if piece.nbytes > 1024 and any(count % 16 for count in (piece.nbytes, *offsets)):
                journal.warn(f"{call} whose pieces are not 16-byte aligned")

    def _check_tensors(self, call, tensors):
        device = torch.device(settings.device_type, torch.accelerator.current_device_index())
        if not tensors:
            raise ValueError("Tensor list must be nonempty")
        for tensor in tensors:
            if tensor.device != device:
                raise RuntimeError(f"{call} on {device} got a tensor on {tensor.device}")
            if not tensor.is_contiguous():
                raise ValueError("Tensors must be contiguous")
            if call != "p2p" and tensor.dtype != tensors[0].dtype:
                raise TypeError("Tensors must have identical type")
        if "reduce" in call and tensors[0].dtype == torch.float64 and settings.flavour == "ascend":
            journal.warn("float64 reduction: HCCL has none")

    def _bytes(self, call, reads, writes, details):
        """What this rank sends, and what the call's time goes by. Reductions and gathers run round a ring."""
        size, (read, written) = self.size(), (sum(tensor.nbytes for tensor in side) for side in (reads, writes))
        if call == "p2p":
            return read, read or written
        carried = max(read, written) * (size - 1) * (2 if call == "all_reduce" else 1) // size
        if call == "broadcast":
            return written * (size - 1) * (details[0] == self.rank()), carried
        if call == "all_to_all" and any(rows := details[1]):
            return read - read * rows[self.rank()] // sum(rows), carried
        return carried if read or call != "all_to_all" else 0, carried

    def _launch(self, call, reads, writes, opts, *details):
        tensors, current = [*reads, *writes], torch.accelerator.current_stream()
        self._check_tensors(call, tensors)
        is_async, is_first = getattr(opts, "asyncOp", True), self._last_call is None
        stream = self._stream if is_async else current
        if is_async:
            stream.wait_stream(current)
        if is_first:
            journal.note("communicator")
        else:
            self._last_call.wait(stream)
        name = f"{call}:{str(tensors[0].dtype).removeprefix('torch.')}"
        sent, carried = self._bytes(call, reads, writes, details)
        journal.note(f"collective {stream.stream_id} {name} {sent} {carried}{journal.accesses(reads, writes)}")
        self._last_call = stream.record_event()

        aliases = [[journal.host_alias(tensor) for tensor in side] for side in (reads, writes)]
        device = current.device_index if is_first and call != "p2p" else None
        job = self._jobs.submit(self._carry, device, call, *aliases, *details)
        work = Work(job, self._aborted, self._last_call if is_async else None, tensors)
        if not is_async:
            work.wait()
        return work

    def _carry(self, first_call_on, call, *arguments):
        if self._wire:
            if first_call_on is not None:
                self._wire.refuse_shared_devices(first_call_on)
            with torch.inference_mode():  # which may write to any tensor, as a library does
                getattr(self._wire, call)(*arguments)


class _NcclGroup(Group):
    """As torch makes a ProcessGroupNCCL."""

    Options = type("Options", (), {})

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, options._timeout)

    def _set_sequence_number_for_group(self):
        pass


class _Gloo:
    """Moves each call's data between host aliases, over loopback, and returns when it has arrived."""

    def __init__(self, store, rank, size, timeout):
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")], timeout
        self._gloo, self._rank, self._size = dist.ProcessGroupGloo(store, rank, size, options), rank, size

    def refuse_shared_devices(self, device):
        devices = torch.empty(self._size, dtype=torch.int64)
        self.all_gather([torch.tensor([device])], [devices])
        if len(set(devices.tolist())) < self._size:
            raise RuntimeError(f"Duplicate GPU detected: the ranks are on devices {devices.tolist()}")

    def all_reduce(self, _, tensors, op):
        options, is_mean = dist.AllreduceOptions(), op == dist.ReduceOp.AVG
        options.reduceOp = dist.ReduceOp.SUM if is_mean else op
        for tensor in tensors:
            self._gloo.allreduce([tensor], options).wait()
            if is_mean:
                tensor.div_(self._size)

    def reduce_scatter(self, wholes, pieces, op):
        joined = torch.cat([whole.view(self._size, -1) for whole in wholes], 1)
        self.all_reduce([], [joined], op)
        for piece, part in zip(pieces, joined[self._rank].split([piece.numel() for piece in pieces])):
            piece.view(-1).copy_(part)

    def all_gather(self, pieces, wholes):
        mine = torch.cat([piece.view(-1) for piece in pieces])
        rows = mine.new_empty(self._size, len(mine))
        self._gloo.allgather([list(rows)], [mine]).wait()
        for whole, columns in zip(wholes, rows.split([piece.numel() for piece in pieces], 1)):
            whole.view(columns.shape).copy_(columns)

    def broadcast(self, _, tensors, root):
        options = dist.BroadcastOptions()
        options.rootRank = root
        self._gloo.broadcast(tensors, options).wait()

    def all_to_all(self, inputs, outputs, received, sent):
        self._gloo.alltoall_base(*outputs, *inputs, received, sent, dist.AllToAllOptions()).wait()

    def p2p(self, sends, receives, targets, sources):
        works = [self._gloo.send([tensor], peer, 0) for tensor, peer in zip(sends, targets)]
        works += [self._gloo.recv([tensor], peer, 0) for tensor, peer in zip(receives, sources)]
        for work in works:
            work.wait()
