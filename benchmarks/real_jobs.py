"""Train a model on the CPU, in rounds of plain, changed and captured steps: torchrun ... real_jobs.py MODEL FOLDER"""

import argparse
import json
import time
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import record_function

import chakra_tools

REGION = "augment"
SLOWDOWN = 3
PLAIN_STEPS = 10
SKIPPED = 13
RECORDED = 7


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell = nn.GRUCell(width, width)

    def forward(self, batch):
        state = None
        for token in batch.unbind(1):
            state = self.cell(token, state)
        return state


def transformer(width, layers):
    return nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers)))


def convolutions():
    return nn.Sequential(*(part for _ in range(6) for part in (nn.Conv1d(16, 16, 3), nn.BatchNorm1d(16), nn.ReLU())))


MODELS = {  # each with the shape of its batch; the profiler's model was worked out on the last two alone
    "small transformer": (lambda: transformer(32, 4), (4, 16, 32)),
    "wide transformer": (lambda: transformer(256, 2), (4, 64, 256)),
    "RNN": (lambda: Recurrent(64), (8, 32, 64)),
    "DDP": (lambda: nn.parallel.DistributedDataParallel(transformer(96, 2)), (8, 32, 96)),
    "MLP": (lambda: nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), nn.GELU()) for _ in range(20))), (32, 64)),
    "convolutions": (convolutions, (8, 16, 64)),
}


def make_step(name):
    build, shape = MODELS[name]
    model = build()
    batch = torch.randn(shape)
    mixer = torch.randn(2, 256, 256)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-6)

    def step(repeats=1):
        with record_function(REGION):
            for _ in range(4 * repeats):
                torch.tanh(mixer[0] @ mixer[1])
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def timed(step, repeats):
    times = []
    for _ in range(PLAIN_STEPS + 1):
        start = time.perf_counter()
        step(repeats)
        times.append((time.perf_counter() - start) * 1e6)
    return times[1:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("rounds", type=int)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Profiling made the step")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    step = make_step(options.model)
    is_last = dist.get_rank() == dist.get_world_size() - 1
    timed(step, 1)
    truths = []
    for number in range(options.rounds):
        truths.append({"plain": [], "changed": []})
        for detail in ("split", "full", None):
            truths[-1]["plain"] += timed(step, 1)
            truths[-1]["changed"] += timed(step, SLOWDOWN if is_last else 1)
            if detail:
                skip, steps = (SKIPPED, RECORDED) if detail == "split" else (1, 3)  # with 1, no step is timed
                with chakra_tools.capture(
                    options.folder / f"{detail}{number}", skip=skip, steps=steps, detail=detail
                ) as recorder:
                    for _ in range(skip + steps):
                        step()
                        recorder.step()
    if is_last:
        (options.folder / "truths.json").write_text(json.dumps(truths))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
