"""A stand-in for ASTRA-sim's ns-3 backend, with its traps: python fake_ns3.py FAULT FLAGS...

A message takes 1 us, and a nanosecond for each byte. There are no slots and no shared links. It never exits.
"""

import heapq
import json
import sys
import time
from collections import defaultdict
from itertools import count
from pathlib import Path

from chakra_tools.et.framing import messages

SEND, RECV, COLLECTIVE = 5, 6, 7
events = []
order = count()
arrived = set()
waiting = {}
now = 0


def spin():
    sys.stdout.flush()
    time.sleep(3600)


def later(nanoseconds, action):
    heapq.heappush(events, (now + nanoseconds, next(order), action))


def transfer(rank, node, end):
    told = {attr.name: getattr(attr, attr.WhichOneof("value")) for attr in node.attr}
    key = told.get("comm_src", rank), told.get("comm_dst", rank), told["comm_tag"]
    assert key[0] != key[1] and 0 < told["comm_size"] < 1 << 31
    if node.type == SEND:
        later(1000 + told["comm_size"], lambda: (end(), waiting.pop(key, lambda: arrived.add(key))()))
    elif key in arrived:
        arrived.remove(key)
        later(0, end)
    else:
        assert key not in waiting
        waiting[key] = end


def play(rank, prefix, done, algorithms=None):
    """Play a graph. One with `algorithms` is a rank's own, and is logged."""
    _, *nodes = messages(f"{prefix}.{rank}.et")
    missing = {node.id: {*node.data_deps, *node.ctrl_deps} for node in nodes}
    followers = defaultdict(list)
    for node in nodes:
        for source in missing[node.id]:
            followers[source].append(node)

    def log(event, node):
        if algorithms is not None:
            print(f"{event},sys->id={rank}, tick={now}, node->id={node.id}, node->name={node.name}")

    def start(node):
        def end():
            log("callback", node)
            del missing[node.id]
            for follower in followers[node.id]:
                missing[follower.id].remove(node.id)
                if not missing[follower.id]:
                    start(follower)
            if not missing:
                done()

        log("issue", node)
        if node.type in (SEND, RECV):
            transfer(rank, node, end)
        elif node.type == COLLECTIVE and str(node.id) in algorithms:
            play(rank, algorithms[str(node.id)], end)
        else:
            later(node.duration_micros * 1000 or 1, end)

    for root in [node for node in nodes if not missing[node.id]]:
        start(root)


fault, *flags = sys.argv[1:]
if fault == "crash":
    print("no route")
    sys.exit(3)
files = {flag.split("-configuration=")[0][2:]: flag.split("=", 1)[1] for flag in flags}
if fault == "spin":
    spin()
listed = Path(json.loads(Path(files["system"]).read_text())["per-node-custom-implementation"]).read_text()
by_node = dict(line.split(": ") for line in listed.splitlines() if ": " in line)
(ranks,) = json.loads(Path(files["logical-topology"]).read_text())["logical-dims"]
for number in range(int(ranks)):
    play(number, files["workload"], lambda rank=number: print(f"[info] sys[{rank}] finished, {now} cycles"), by_node)
while events:
    now, _, act = heapq.heappop(events)
    act()
spin()
