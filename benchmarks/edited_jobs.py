"""Train a model on the CPU as it is and with changes, in turns: torchrun ... edited_jobs.py FOLDER MODEL ROUNDS

Each round captures the model as it is, and times it and each changed model without the profiler.
"""

import argparse
import gc
import json
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.nn import functional

import chakra_tools

TIMED_STEPS = 3
SKIPPED = 5
RECORDED = 3
VOCABULARY = 1000
SEQUENCE = 96
WIDTH = 256
CHANNELS = 32


class Settings(NamedTuple):
    layers: int = 4
    batch: int = 6  # of a microbatch
    microbatches: int = 1
    bucket_mb: float = 1


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.second = nn.Conv2d(CHANNELS, CHANNELS, 3, padding=1, bias=False)
        self.first_norm = nn.BatchNorm2d(CHANNELS)
        self.second_norm = nn.BatchNorm2d(CHANNELS)

    def forward(self, x):
        inner = functional.relu(self.first_norm(self.first(x)))
        return functional.relu(x + self.second_norm(self.second(inner)))


def convolutional(settings):
    stem = nn.Conv2d(3, CHANNELS, 5, padding=2)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(CHANNELS, 10)
    model = nn.Sequential(stem, *(Residual() for _ in range(settings.layers)), *head)
    return model, torch.randn(settings.batch, 3, 56, 56), torch.randint(10, (settings.batch,))


def transformer_parts(settings):
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True) for _ in range(settings.layers)
    ]
    return [nn.Embedding(VOCABULARY, WIDTH), *blocks, nn.Linear(WIDTH, VOCABULARY)]


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, -2), labels.flatten())


def plain_step(name, settings):
    if name == "convolutional":
        model, inputs, labels = convolutional(settings)
    else:
        model = nn.Sequential(*transformer_parts(settings))
        inputs = labels = torch.randint(VOCABULARY, (settings.batch, SEQUENCE))
    if name == "DDP":
        model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=settings.bucket_mb)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step():
        for _ in range(settings.microbatches):
            loss_of(model(inputs), labels).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def pipeline_step(settings):
    rank = dist.get_rank()
    parts = transformer_parts(settings)
    half = len(parts) // 2
    model = nn.Sequential(*(parts[half:] if rank else parts[:half]))
    stage = pipelining.PipelineStage(model, rank, 2, torch.device("cpu"))
    schedule = pipelining.Schedule1F1B(stage, settings.microbatches, loss_fn=loss_of)
    tokens = torch.randint(VOCABULARY, (settings.microbatches * settings.batch, SEQUENCE))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def step():
        if rank:
            schedule.step(target=tokens, return_outputs=False)
        else:
            schedule.step(tokens)
        optimizer.step()
        optimizer.zero_grad()

    return step


def make_step(name, settings):
    return pipeline_step(settings) if name == "pipeline" else plain_step(name, settings)


def variants_of(name):
    traced = Settings(microbatches=3, batch=5) if name == "pipeline" else Settings()
    variants = {
        "traced": traced,
        "layers": traced._replace(layers=2 * traced.layers),
        "batch": traced._replace(batch=2 * traced.batch),
        "microbatches": traced._replace(microbatches=2 * traced.microbatches),
    }
    if name == "DDP":
        variants["larger buckets"] = traced._replace(bucket_mb=100)
        variants["smaller buckets"] = traced._replace(bucket_mb=0.25)
    return variants


def timed(step):
    times = []
    for _ in range(TIMED_STEPS + 1):
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e6)
    return times[1:]


def peak_bytes(name, settings, scratch):
    """Return the most that the allocator held in the third step, by its own count since before the model was made."""
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        torch.empty(1)
        step = make_step(name, settings)
        step()
        step()
        gc.collect()
        with torch.profiler.record_function("measured step"):
            step()
        del step
        gc.collect()
    profile.export_chrome_trace(str(scratch))
    events = json.loads(scratch.read_text())["traceEvents"]
    scratch.unlink()
    start = next(event["ts"] for event in events if event.get("name") == "measured step")
    totals = sorted((event["ts"], event["args"]["Total Allocated"]) for event in events if event["name"] == "[memory]")
    return max(total for at, total in totals if at >= start) - totals[0][1]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("model", choices=["transformer", "convolutional", "DDP", "pipeline"])
    parser.add_argument("rounds", type=int)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "Profiling made the step")
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    options.folder.mkdir(parents=True, exist_ok=True)
    variants = variants_of(options.model)
    truths = {}
    for label, settings in variants.items():
        # The profiler misses what gloo's own threads free, which now and then is a whole set of buckets.
        peak = min(peak_bytes(options.model, settings, options.folder / f"memory.{rank}.json") for _ in range(3))
        truths[label] = {"settings": settings._asdict(), "peak_bytes": peak, "steps_us": []}

    steps = {label: make_step(options.model, settings) for label, settings in variants.items()}
    for number in range(options.rounds):
        for label, step in steps.items():
            truths[label]["steps_us"].append(timed(step))
        folder = options.folder / f"round{number}"
        with chakra_tools.capture(folder, skip=SKIPPED, steps=RECORDED, detail="split") as recorder:
            for _ in range(SKIPPED + RECORDED):
                steps["traced"]()
                recorder.step()
    (options.folder / f"truths.{rank}.json").write_text(json.dumps(truths))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
