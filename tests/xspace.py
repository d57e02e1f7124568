"""Write XLA's profiles and programs byte by byte, apart from the reader's schema. Times are microseconds."""

F32 = 11
BF16 = 16


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def fields(*pairs):
    """A message of these (number, value) pairs. A list repeats its field."""
    data = bytearray()
    for number, values in pairs:
        for value in values if isinstance(values, list) else [values]:
            if isinstance(value, int):
                data += varint(number << 3) + varint(value)
            else:
                payload = value.encode() if isinstance(value, str) else value
                data += varint(number << 3 | 2) + varint(len(payload)) + payload
    return bytes(data)


def event(name, start, dur, shared=None, /, **stats):
    return name, start, dur, shared or {}, stats


def plane(name, lines=None, labels=None, **stats):
    """`lines` has each line's events, and `labels` the stats of names that no event has."""
    stat_ids = {}
    labels = dict(labels or {}) | {one[0]: one[3] for events in (lines or {}).values() for one in events}
    label_ids = {label: number for number, label in enumerate(labels, 1)}

    def encoded(stats):
        kinds = {int: 4, str: 5, bytes: 6}
        return [
            fields((1, stat_ids.setdefault(key, len(stat_ids) + 1)), (kinds[type(value)], value))
            for key, value in stats.items()
        ]

    def line(title, events):
        rows = [
            fields((1, label_ids[label]), (2, round(start * 1e6)), (3, round(dur * 1e6)), (4, encoded(own)))
            for label, start, dur, _, own in events
        ]
        return fields((2, title), (4, rows))

    return fields(
        (2, name),
        (3, [line(*item) for item in (lines or {}).items()]),
        (4, [fields((1, label_ids[key]), (2, fields((2, key), (5, encoded(labels[key]))))) for key in labels]),
        (6, encoded(stats)),
        (5, [fields((1, number), (2, fields((2, key)))) for key, number in stat_ids.items()]),
    )


def write_space(path, *planes, host="node"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(fields((1, list(planes)), (4, host)))
    return path


def instruction(number, name, opcode, shape, operands=(), *more):
    array = fields((2, shape[0]), (3, list(shape[1:])))
    return fields((1, name), (2, opcode), (3, array), (35, number), (36, list(operands)), *more)


def program(instructions, partitions):
    computation = fields((2, instructions), (5, 1), (6, len(instructions)))
    assignment = fields((3, [fields((1, device)) for device in range(partitions)]))
    return fields((1, fields((3, computation), (15, assignment))))


def host(steps=1, period=1000, mark=""):
    """A thread that calls `step`, and waits until 700 µs."""
    return [
        one
        for at in range(0, steps * period, period)
        for one in (
            event("train" + mark, at, 900, step_num=at // period),
            event("our block" + mark, at + 2, 2, note=mark),
            event("PjitFunction(step)", at + 10, 40),
            event("$api.py:1 block_until_ready", at + 60, 640),
        )
    ]


def tpu_job(path, groups="{{0,1}}", cores=2, steps=1, mark=""):
    """Each core multiplies, starts an all-reduce, adds beside it, waits for it, and multiplies again."""
    matrix = "bf16[64,32]{1,0}"
    matmul = {"hlo_category": "convolution fusion", "flops": 4000, "bytes_accessed": 300, "source": mark}
    ops = [
        (f"%first{mark} = {matrix} fusion({matrix} %x), kind=kOutput", 100, 100, matmul),
        (
            f"%ar{mark} = {matrix} all-reduce-start({matrix} %first{mark}), channel_id=1, replica_groups={groups}, "
            "use_global_device_ids=true",
            200,
            1,
            {"hlo_category": "all-reduce-start"},
        ),
        (f"%beside = {matrix} add({matrix} %y, {matrix} %y)", 201, 99, {"hlo_category": "add", "bytes_accessed": 50}),
        (f"%done = {matrix} all-reduce-done({matrix} %ar{mark})", 300, 200, {"hlo_category": "all-reduce-done"}),
        (f"%second = {matrix} fusion({matrix} %done, {matrix} %first{mark}), kind=kOutput", 500, 195, matmul),
    ]
    starts = range(0, 1000 * steps, 1000)
    lines = {
        "XLA Modules": [event("jit_step(1)", at + 100, 595) for at in starts],
        "XLA Ops": [event(text, at + start, dur, shared) for at in starts for text, start, dur, shared in ops],
    }
    devices = [plane(f"/device:TPU:{core}", lines, device_type_string=mark or "TPU v6 Lite") for core in range(cores)]
    threads = plane("/host:CPU", {"python" + mark: host(steps, mark=mark)})
    return write_space(path, *devices, threads, host="node" + mark)


def gpu_job(path, groups, gpus=4, steps=1, mark=""):
    """Each GPU multiplies on stream 1, all-reduces that on stream 2, and then negates the sum on stream 1."""
    hlo = program(
        [
            instruction(1, "x", "parameter", (BF16, 64, 32)),
            instruction(2, "w", "parameter", (BF16, 32, 16)),
            instruction(3, "dot" + mark, "dot", (F32, 64, 16), (1, 2), (30, fields((1, 1)))),
            instruction(4, "start", "all-reduce-start", (F32, 64, 16), (3,), (26, 1), (71, 1), groups),
            instruction(5, "done", "all-reduce-done", (F32, 64, 16), (4,)),
            instruction(6, "negate", "negate", (F32, 64, 16), (5,)),
        ],
        gpus,
    )
    work = [(1, "gemm" + mark, "dot" + mark, 100, 100), (2, "ncclDevKernel", "start", 200, 300)]
    work.append((1, "negate", "negate", 500, 195))
    devices = []
    launches = []
    for gpu in range(gpus):
        lines = {}
        for at in range(0, 1000 * steps, 1000):
            for index, (stream, name, op, start, dur) in enumerate(work):
                stats = {"correlation_id": len(launches) + 1}
                launches.append(event("cuLaunchKernel" + mark, at + 12 + 3 * gpu + index, 0.5, **stats))
                stats |= {"hlo_module": "jit_step", "program_id": 1, "hlo_op": op, "kernel_details": "grid:2,1,1"}
                lines.setdefault(f"Stream #{stream}(Compute)", []).append(event(name, at + start, dur, **stats))
        devices.append(plane(f"/device:GPU:{gpu}", lines, gpu_device_name=mark or "NVIDIA H200"))
    programs = plane("/host:metadata", labels={"jit_step(1)": {"Hlo Proto": hlo}})
    threads = plane("/host:CPU", {"python": host(steps, mark=mark), "launcher" + mark: launches})
    return write_space(path, *devices, programs, threads, host="node" + mark)


def listed(*groups):
    return [fields((1, list(ids))) for ids in groups]
