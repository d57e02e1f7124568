"""Write a program as text, and read it back as text after an edit. Times are nanoseconds.

    forward:                                a phase
    mm x[4,8] w[8,16] -> y[4,16]h           an operator of aten, whose kernel takes 1,000
    @hook                                   a record; what is indented lies within the line above
      all_reduce g[8] took=500              a comm op, which otherwise takes a nanosecond for each byte

A tensor's name stands for its storage, and `_` has none. It is in float32 unless a letter of `DTYPES` follows. A dot is
an argument that is no tensor, and `-> ?` says that results were not recorded. New storages are named n1, n2 and so on.
"""

import re
from textwrap import dedent
from types import SimpleNamespace

from msgspec.structs import replace

from chakra_tools.hardware.op_spec import OpSpec, op_spec
from chakra_tools.hardware.operator_cost import has_flop_formula, operator_family
from chakra_tools.hardware.profiler import IDLE_OPERATORS
from chakra_tools.hardware.retiming import KernelModel
from chakra_tools.hardware.tensors import Tensor
from chakra_tools.job import kinds
from chakra_tools.job.comm import CommOp
from chakra_tools.job.info import Info
from chakra_tools.notes import Notes
from chakra_tools.predict.model.passes import Stages
from chakra_tools.predict.model.retiming import Retimer
from chakra_tools.predict.program.program import Call, Comm, Link, Op, Program, ops_of
from chakra_tools.records import Group, Kernel

DTYPES = {"": "float32", "h": "bfloat16", "q": "float8", "i": "int64", "j": "int32", "c": "complex64"}
_LETTERS = {dtype: letter for letter, dtype in DTYPES.items()} | {"float8_e4m3fn": "q"}
_NAMES = {
    "@hook": f"{kinds.BACKWARD_PREFIX}: {kinds.ACCUMULATION_RECORD}",
    "@backward": f"{kinds.BACKWARD_PREFIX}: MmBackward0",
    "gradient": kinds.ACCUMULATION_RECORD,
}
_COMM_KINDS = (*kinds.COLLECTIVE_NAMES, *kinds.TRANSFER_KINDS)
_LAUNCH_NOTHING = IDLE_OPERATORS | {kinds.ACCUMULATION_RECORD, "aten::view_as_complex", "aten::view_as_real"}
THREAD, STREAM, COMM_STREAM = 1, 7, 20
HOST_NS, KERNEL_NS = 100, 1000


class PaperKernels(KernelModel):
    """A byte takes a nanosecond. A FLOP takes 4 in float32, 2 in 16 bits and 1 in float8."""

    def __init__(self):
        super().__init__(SimpleNamespace(capability="8.0"))

    def ns(self, workload):
        return workload.flops * {"bfloat16": 2, "float8": 1}.get(workload.dtype, 4) or workload.bytes


def paper_retimer():
    """A comm op's time is in proportion to its bytes."""
    return Retimer(PaperKernels(), lambda comm, size: comm.transfer * size / comm.record.bytes)


def stages_of(*ranks):
    """A pipeline whose stages are these ranks."""
    stages = Stages.__new__(Stages)
    stages.of_rank = {rank: stage for stage, rank in enumerate(ranks)}
    stages.count = len(ranks)
    return stages


def lines(text):
    return [line for line in dedent(text).splitlines() if line.strip()]


class Step:
    def __init__(self, text, on_cpu=False, rank=0):
        self.program = Program(rank, Info(groups=[Group("0", 4)]), [], THREAD, on_cpu, [rank])
        self.notes, self.retimer = Notes(), paper_retimer()
        self.storages = {"_": 0}
        phase, around = "forward", []
        rows = lines(text)
        depths = [(len(row) - len(row.lstrip())) // 2 for row in rows]
        for row, depth, next_depth in zip(rows, depths, [*depths[1:], 0], strict=True):
            if row.endswith(":"):
                phase = row[:-1]
            else:
                around[depth:] = [self._add(row, phase, around[depth - 1] if depth else None, next_depth <= depth)]

    def _add(self, row, phase, parent, is_leaf):
        options = dict(re.findall(r" (\w+)=(\S+)", row))
        left, _, right = re.sub(r" \w+=\S+", "", row).partition("->")
        word, *inputs = left.split()
        name = _NAMES.get(word, word.removeprefix("@"))
        if word.startswith("@"):
            self.program.calls.append(Call([Op(name, kinds.ANNOTATION, True, THREAD, (HOST_NS,), parent)], phase))
            return self.program.calls[-1].head
        if "::" not in name and not name.startswith("triton_"):
            name = f"{'c10d' if word in _COMM_KINDS else 'aten'}::{name}"
        spec = op_spec(name, list(map(self.tensor, inputs)), list(map(self.tensor, right.strip(" ?").split())))
        spec = OpSpec(replace(spec.record, id=0)) if "?" in right else spec
        op = Op(name, kinds.OPERATOR, True, THREAD, (int(options.get("host", HOST_NS)),), parent, spec)
        if parent is None or parent.role == kinds.ANNOTATION:
            self.program.calls.append(Call([], phase))
        ops = self.program.calls[-1].ops
        ops.append(op)
        if word in _COMM_KINDS:
            ops.append(self._comm_op(word, op, options))
        elif is_leaf and name not in _LAUNCH_NOTHING and not self.program.computes_on_host:
            family = operator_family(name, flops=has_flop_formula(name))
            took = int(options.get("took", KERNEL_NS))
            kernel = Op(options.get("kernel", "kernel"), kinds.KERNEL, False, STREAM, (took,), op)
            floats = [tensor.dtype for tensor in spec.inputs if "float" in tensor.dtype]
            kernel.kernel = Kernel(family, (*floats, "float32")[0].partition("_")[0])
            kernel.links = (Link(op, kinds.LAUNCH),)
            ops.append(kernel)
        return op

    def _comm_op(self, kind, issuer, options):
        size = int(options.get("bytes", issuer.inputs[-1].bytes if issuer.inputs else -1))
        op = Op(f"nccl:{kind}", kinds.KERNEL, False, int(options.get("lane", COMM_STREAM)), (0,), issuer)
        record = CommOp(kind, size, options.get("group", "0"), peer=int(options.get("peer", -1)))
        op.comm = Comm(record, int(options.get("took", size)), issuer)
        op.links = (Link(issuer, kinds.LAUNCH),)
        op.device = kinds.CPU_DEVICE if self.program.computes_on_host else 0
        return op

    def tensor(self, word):
        if word in (".", "True", "False"):
            return {".": None, "True": True, "False": False}[word]
        name, sides, letter = re.fullmatch(r"(\w+)\[([\d,]*)\](\w?)", word).groups()
        shape = tuple(int(side) for side in sides.split(",") if side)
        return Tensor(shape, DTYPES[letter], self.storages.setdefault(name, len(self.storages)))

    def text(self):
        """Return a line for each operator, with its tensors alone."""
        names = {storage: name for name, storage in self.storages.items()}

        def word(tensor):
            name = names.setdefault(tensor.storage, f"n{len(names) - len(self.storages) + 1}")
            return f"{name}[{','.join(map(str, tensor.shape))}]{_LETTERS[tensor.dtype]}"

        return [
            " ".join([_short(op), *map(word, op.inputs), *(["->"] if op.outputs else []), *map(word, op.outputs)])
            for op in self.ops
            if op.role == kinds.OPERATOR
        ]

    @property
    def calls(self):
        return self.program.calls

    @property
    def ops(self):
        return list(ops_of(self.calls))

    @property
    def names(self):
        return " ".join(_short(call.head) for call in self.calls)

    @property
    def kernels(self):
        return [op for op in self.ops if op.computes]

    @property
    def comm_ops(self):
        return [op for op in self.ops if op.comm]

    @property
    def noted(self):
        return {note.key: note.count for note in self.notes}


def _short(op):
    return {name: word for word, name in _NAMES.items()}.get(op.name) or op.name.rpartition("::")[2]


def spans(ops):
    """Return each op's time, with how far it may shrink and grow, to a nanosecond."""
    return [(round(op.time), round(op.may_shrink), round(op.may_grow)) for op in ops]


def waits_of(op):
    return [link.source for link in op.links if link.kind != kinds.LAUNCH]
