"""A strict stand-in for torch.distributed and mint.distributed, so that the code for NCCL and HCCL runs on CPUs.

It refuses buffers that are not contiguous, are unequal or have a dtype that a library lacks. Outputs hold NaN until
`wait()`, which fails if an input has changed or a buffer was freed. In the rest it is as unkind as the hardware:
calls of one size pair up whatever they are for, other mismatches hang, a communicator runs its calls in order, a
send ends only when it is received, and max and min drop NaN.
"""

import concurrent.futures
import functools
import importlib
import itertools
import os
import weakref
from collections import Counter
from types import SimpleNamespace

import numpy as np

from hyper_parallel.runtime.process_group import current_world
from tests.harness.stand_in_streams import Post, Stream, hang

CARRIED = ("float64", "float32", "float16", "bfloat16", "int64", "int32", "int8", "uint8")
_COMBINE = {"sum": np.add, "max": np.fmax, "min": np.fmin}
_instances = itertools.count()

current = None  # the stand-in that this rank uses


class Refused(AssertionError):
    """A call that the real library would reject, or get wrong without a word."""


def attach(platform):
    """Carry this world's CPU tensors through the backend's device code. Returns the stand-in."""
    global current
    world = current_world()
    current = (TorchStandIn if platform.name == "torch" else MindSporeStandIn)(platform.memory)
    if world.size > 1:
        comm = importlib.import_module(f"hyper_parallel.platform.{platform.name}.comm")
        platform.comm.attach("cpu", comm.device_link(world, "cpu", current))
    return current


class Communicator:
    def __init__(self, name, ranks):
        self.name, self.ranks, self.stream = name, ranks, Stream()
        self.used = self.aborted = False

    def abort(self):
        self.aborted = True


class Work:
    def __init__(self, stand_in, communicator, job, inputs, outputs):
        self._stand_in, self._communicator = stand_in, communicator
        arrays = [stand_in.array(tensor).copy() for tensor in inputs]
        for tensor in outputs:
            stand_in.array(tensor).view(np.uint8)[:] = 0xFF  # NaN in every float dtype
        # Weak, because keeping buffers alive is the caller's job.
        self._buffers = [(weakref.ref(tensor), stand_in.array(tensor).tobytes()) for tensor in (*outputs, *inputs)]
        self._future = communicator.stream.submit(lambda: job(*arrays))

    def wait(self):
        while not concurrent.futures.wait([self._future], 0.05).done:
            if self._stand_in.gives_up(self._communicator):
                return
        buffers, self._buffers = self._buffers, []
        for reference, before in buffers:
            if reference() is None:
                raise Refused("a buffer was freed while in flight")
            if self._stand_in.array(reference()).tobytes() != before:
                raise Refused("a buffer changed while in flight")
        for (reference, _), result in zip(buffers, self._future.result()):
            self._stand_in.array(reference())[:] = result


class StandIn:
    """What the two modules have in common."""

    def __init__(self, memory):
        self._memory, self._post = memory, None
        self.calls = Counter()
        self.stuck = False  # set it, and no wait is ever broken off

    @property
    def _world(self):
        return current_world()

    def array(self, tensor):
        return self._memory.host_array(tensor)

    def is_initialized(self):
        return self._post is not None

    def get_rank(self, group=None):
        return self._world.rank

    def get_world_size(self, group=None):
        return self._world.size

    def TCPStore(self, host_name, port, world_size=None, is_master=False, timeout=None):
        if is_master != (self._world.rank == 0) or not (isinstance(host_name, str) and port > 0):
            raise Refused("rank 0 must host the store, at an address that all know")
        return f"{host_name}:{port}"

    def init_process_group(self, backend=None, init_method=None, timeout=None, world_size=-1, rank=-1, store=None):
        if self.is_initialized() or (rank, world_size) != (self._world.rank, self._world.size):
            raise Refused("started twice, or with the wrong rank")
        self._post = Post(self._world.monitor, f"stand-in/{next(_instances)}/{store}")

    def all_gather_into_tensor(self, output_tensor, input_tensor, group=None, async_op=False):
        group = self._check("all_gather", group, [output_tensor, input_tensor], async_op)
        self._require_sizes(output_tensor, input_tensor, len(group.ranks))

        def job(piece):
            return [np.concatenate(self._swap(group, ("all_gather", piece.nbytes), [piece] * len(group.ranks)))]

        return Work(self, group, job, [input_tensor], [output_tensor])

    def reduce_scatter_tensor(self, output, input, op="sum", group=None, async_op=False):
        group, combine = self._check("reduce_scatter", group, [output, input], async_op), self._combine(op)
        self._require_sizes(input, output, len(group.ranks))

        def job(whole):
            return [combine(self._swap(group, ("reduce_scatter", whole.nbytes), np.split(whole, len(group.ranks))))]

        return Work(self, group, job, [input], [output])

    def all_reduce(self, tensor, op="sum", group=None, async_op=False):
        group, combine = self._check("all_reduce", group, [tensor], async_op), self._combine(op)

        def job(array):
            return [combine(self._swap(group, ("all_reduce", array.nbytes), [array] * len(group.ranks)))]

        return Work(self, group, job, [tensor], [tensor])

    def broadcast(self, tensor, src, group=None, async_op=False):
        group = self._check("broadcast", group, [tensor], async_op, peers=[src])

        def job(array):
            arrays = self._swap(group, ("broadcast", src, array.nbytes), [array] * len(group.ranks))
            return [arrays[group.ranks.index(src)]]

        return Work(self, group, job, [tensor], [tensor])

    def all_to_all_single(
        self, output, input, output_split_sizes=None, input_split_sizes=None, group=None, async_op=False
    ):
        group = self._check("all_to_all", group, [output, input], async_op)
        for tensor, sizes in ((output, output_split_sizes), (input, input_split_sizes)):
            if len(sizes) != len(group.ranks) or (sum(sizes),) != tuple(tensor.shape):
                raise Refused(f"unequal buffers: splits {sizes} of shape {tensor.shape}")

        def job(whole):
            parts = self._swap(group, "all_to_all", np.split(whole, np.cumsum(input_split_sizes)[:-1]))
            return [np.concatenate(parts)] if [part.size for part in parts] == output_split_sizes else hang()

        return Work(self, group, job, [input], [output])

    def isend(self, tensor, dst=None, group=None, tag=0):
        raise Refused("messages must be batched, or two ranks that both send would hang")

    def irecv(self, tensor, src=None, group=None, tag=0):
        raise Refused("messages must be batched, or two ranks that both send would hang")

    def P2POp(self, op, tensor, peer, group=None, tag=0):
        if tag or op not in (self.isend, self.irecv) or peer == self._world.rank:
            raise Refused("a message has no tag, and goes to or comes from another rank")
        return SimpleNamespace(is_send=op == self.isend, tensor=tensor, peer=peer, group=group)

    def batch_isend_irecv(self, p2p_op_list):
        if len({op.group for op in p2p_op_list}) != 1 or not self._communicator(p2p_op_list[0].group).used:
            raise Refused("a batch needs one group, which has run a collective")
        for op in p2p_op_list:
            group = self._check("message", op.group, [op.tensor], True, peers=[op.peer])
        sends, receives = ([op for op in p2p_op_list if op.is_send == side] for side in (True, False))
        targets, sources = [op.peer for op in sends], [(op.peer, self.array(op.tensor).nbytes) for op in receives]
        dtypes, post = [self.array(op.tensor).dtype for op in receives], self._post

        def job(*arrays):
            for peer, array in zip(targets, arrays):
                post.send(peer, (group.name, "message"), array.tobytes())
            for peer, _ in sources:
                post.send(peer, (group.name, "ready"), None)
            received = [post.receive(peer, (group.name, "message")) for peer, _ in sources]
            for peer in targets:
                post.receive(peer, (group.name, "ready"))
            if [len(data) for data in received] != [nbytes for _, nbytes in sources]:
                hang()
            return list(map(np.frombuffer, received, dtypes))

        return [Work(self, group, job, [op.tensor for op in sends], [op.tensor for op in receives])]

    def _new_communicator(self, name, ranks):
        if not isinstance(ranks, list) or self._world.rank not in ranks:
            raise Refused("a group is a list of ranks, this one among them")
        return Communicator(name, sorted(ranks))

    def _check(self, call, group, tensors, async_op, peers=()):
        self.calls[call] += 1
        group, memory = self._communicator(group), self._memory
        dtypes = {memory.dtype_name(tensor) for tensor in tensors}
        if not all(map(memory.is_contiguous, tensors)):
            raise Refused("Tensors must be contiguous")
        if len(dtypes) > 1 or not dtypes <= set(CARRIED):
            raise Refused(f"unequal or unsupported dtypes: {sorted(dtypes)}")
        if call != "all_to_all" and not all(self.array(tensor).size for tensor in tensors):
            raise Refused("an empty buffer")
        if async_op is not True or not set(peers) <= set(group.ranks):
            raise Refused("a call that blocks, or a peer that is not one of the group's global ranks")
        group.used = True
        return group

    def _require_sizes(self, whole, piece, count):
        if self.array(whole).size != count * self.array(piece).size:
            raise Refused(f"unequal buffers: {count} pieces of {piece.shape} and a whole of {whole.shape}")

    def _combine(self, op):
        def combine(arrays):
            with np.errstate(all="ignore"):
                return functools.reduce(_COMBINE[name], arrays)  # in their own dtype, rounding at each step

        name = self._op_name(op)
        return combine

    def _swap(self, group, what, parts):
        """Send each rank its part, and return theirs."""
        for rank, part in zip(group.ranks, parts):
            self._post.send(rank, group.name, (what, part.tobytes()))
        answers = [self._post.receive(rank, group.name) for rank in group.ranks]
        if any(theirs != what for theirs, _ in answers):
            hang()
        return [np.frombuffer(data, parts[0].dtype) for _, data in answers]


class TorchStandIn(StandIn):
    def __init__(self, memory):
        super().__init__(memory)
        self.ReduceOp = importlib.import_module("torch.distributed").ReduceOp
        self.distributed_c10d = SimpleNamespace(_world=SimpleNamespace(group_count=1))
        self.group = SimpleNamespace(WORLD=SimpleNamespace(bound_device_id="as if the user had passed device_id"))

    all_gather_single = StandIn.all_gather_into_tensor
    reduce_scatter_single = StandIn.reduce_scatter_tensor

    def TCPStore(
        self,
        host_name,
        port,
        world_size=None,
        is_master=False,
        timeout=None,
        wait_for_workers=True,
        master_listen_fd=None,
    ):
        if master_listen_fd is not None:
            os.close(master_listen_fd)
        return super().TCPStore(host_name, port, world_size, is_master)

    def new_group(self, ranks=None, timeout=None, backend=None):
        if self.group.WORLD.bound_device_id and len(ranks) < self._world.size:
            raise Refused("splitting a group off a bound default group needs all ranks")
        state = self.distributed_c10d._world
        state.group_count += 1
        return self._new_communicator((state.group_count, *sorted(ranks)), ranks)

    def destroy_process_group(self, group=None):
        if group is None:
            self._post = None

    def gives_up(self, communicator):
        return communicator.aborted and not self.stuck

    def _communicator(self, group):
        if not isinstance(group, Communicator):
            raise Refused(f"{group!r} is not a process group")
        return group

    def _op_name(self, op):
        return {self.ReduceOp.SUM: "sum", self.ReduceOp.MAX: "max", self.ReduceOp.MIN: "min"}[op]


class MindSporeStandIn(StandIn):
    def __init__(self, memory):
        super().__init__(memory)
        self._groups = {}

    def new_group(self, ranks=None):
        name = f"hccl_{sorted(ranks)}"
        if name not in self._groups:
            self._groups[name] = self._new_communicator(name, ranks)
        return name

    def gives_up(self, communicator):
        # Nothing breaks off a collective here, but a real wait does not block the host, so the rank would go on.
        return self._world.monitor.failure and not self.stuck

    def _communicator(self, group):
        if not isinstance(group, str):
            raise Refused(f"a group is a string, not {group!r}")
        return self._groups[group]

    def _op_name(self, op):
        if not isinstance(op, str):
            raise Refused(f"an op is a string, not {op!r}")
        return op
