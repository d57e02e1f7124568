"""`chakra_tools.plan`. It is apart from the rest of the API so that other commands need not import the planner."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from itertools import product
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

from chakra_tools.api.job import LoadedJob
from chakra_tools.errors import ChakraError, require, require_extra
from chakra_tools.et.job_files import check_prefix
from chakra_tools.files import PathLike, guarding
from chakra_tools.hardware.attention_backends import BACKENDS
from chakra_tools.hardware.cluster import (
    CLUSTER_KEYS,
    Cluster,
    described_setting,
    network_of,
    note_switches,
    require_switch_settings,
)
from chakra_tools.hardware.gpu import gpu_named
from chakra_tools.hardware.topology import names_a_file
from chakra_tools.memory import collector_paused
from chakra_tools.notes import Notes
from chakra_tools.planning.architecture import MOST_LAYERS, MOST_MTP_LAYERS
from chakra_tools.planning.configs import architecture_named, config_path
from chakra_tools.planning.figures import PlanFigures
from chakra_tools.planning.frameworks import FRAMEWORKS
from chakra_tools.planning.layout import Training
from chakra_tools.planning.planner import Offer, Planner
from chakra_tools.predict.program.rank_map import MOST_RANKS
from chakra_tools.predict.what_if import WhatIf
from chakra_tools.text import plain_text, quantity_in

if TYPE_CHECKING:
    import pandas as pd

_MOST_SEQUENCES = 1 << 20  # in a batch
_MOST_OFFERS = 256
_LONGEST_SEQUENCE = 1 << 24
_RECOMPUTE = "none", "selective", "full", "offload"
_COUNT_UNITS = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}

Values = int | Sequence[int] | None  # of an axis: one, several, or None for all likely ones


def plan(model: PathLike, **settings: Any) -> pd.DataFrame:
    """Search a model's parallel layouts, and return a DataFrame with a row for each, the fastest first.

    The frame's `attrs` have the rest of what `chakra plan --json` prints, such as the notes. All arguments but `model`
    are keywords, of which `ranks`, `gpu`, `batch` and `sequence` are required.

    Args:
        model: A name such as "llama3-70b", or the path of a Hugging Face config.json.
        ranks: The number of GPUs, or a list of numbers to compare.
        gpu: A GPU's name or file, or a list of them to compare.
        batch: The sequences in a step, on all ranks together.
        sequence: The tokens in a sequence.
        document_length: The tokens in a document, if attention stays within each document of a sequence.
        tokens: The tokens to train on, such as "1T". They give the days and the cost.
        price: The price of a GPU-hour, or a list with one for each GPU.
        layers: The number of layers, in place of the model's own.
        mtp_layers: The number of layers for multi-token prediction, in place of the model's own.
        framework: "megatron", the default, "megatron-bridge" or "torchtitan".
        dtype: "bfloat16", the default, "float8", "float8-rowwise", "float8-blockwise", "mxfp8" or "nvfp4".
        attention: "cudnn", "flash", "efficient" or "math", in place of the framework's choice.
        compile: Whether torchtitan compiles the model. By default it does.
        whole_logits: Have torchtitan take its loss on all logits at once, uncompiled, as its older releases do.
        overlap_dp: Let Megatron overlap data parallelism's collectives with computing.
        overlap_tp: Overlap tensor parallelism's collectives with their matmuls.
        tp, pp, virtual_stages, cp, ep, microbatch, recompute: A value or a list of values for that axis. An axis that
            is left out is searched.
        cluster, gpus_per_node, gpus_per_leaf: The network, by a Cluster or its file and by any of a Cluster's
            settings. Each may be a list, and every combination is then a network to compare.
        network_price: What the network adds to the price of a GPU-hour, or a list with one for each network.
        replay_all: Also time the layouts that are too large or too slow to win.
        output: A prefix at which to write the fastest layout's graphs.
        write_all: Write each rank's graph, however large the job.
        page: An HTML file to write plots to.
    """
    require_extra("pandas", "plan() needs")
    import msgspec
    import pandas as pd

    figures = plan_figures(model, **settings)
    frame = pd.DataFrame([asdict(layout) for layout in figures.layouts])
    if frame["fits"].isna().any():  # so that it still selects rows
        frame["fits"] = frame["fits"].astype("boolean")
    frame.attrs = msgspec.to_builtins(replace(figures, layouts=[]))
    del frame.attrs["layouts"]
    return frame


def plan_figures(
    model: PathLike,
    *,
    ranks: int | Sequence[int],
    gpu: PathLike | Sequence[PathLike],
    batch: int,
    sequence: int,
    document_length: int | None = None,
    tokens: float | str | None = None,
    price: float | Sequence[float] | None = None,
    layers: int | None = None,
    mtp_layers: int | None = None,
    framework: str = "megatron",
    dtype: str = "bfloat16",
    attention: str | None = None,
    compile: bool | None = None,
    whole_logits: bool = False,
    overlap_dp: bool = False,
    overlap_tp: bool = False,
    tp: Values = None,
    pp: Values = None,
    virtual_stages: Values = None,
    cp: Values = None,
    ep: Values = None,
    microbatch: Values = None,
    recompute: str | Sequence[str] | None = None,
    cluster: Cluster | PathLike | Sequence[Cluster | PathLike] | None = None,
    network_price: float | Sequence[float] | None = None,
    replay_all: bool = False,
    output: PathLike | None = None,
    write_all: bool = False,
    page: PathLike | None = None,
    **network: Any,
) -> PlanFigures:
    """Do what `plan` does, and return the figures without needing pandas."""
    require(isinstance(model, str | os.PathLike), "model", model, "a model's name, or the path of its config.json")
    rank_counts = list(dict.fromkeys(ranks)) if isinstance(ranks, list | tuple | range) else [ranks]
    for count in rank_counts or [ranks]:
        _require_count("ranks", count, MOST_RANKS)
    _require_count("batch", batch, _MOST_SEQUENCES)
    _require_count("sequence", sequence, _LONGEST_SEQUENCE)
    if document_length is not None:
        _require_count("document_length", document_length, sequence)
    require(isinstance(framework, str) and framework in FRAMEWORKS, "framework", framework, " or ".join(FRAMEWORKS))
    runner = FRAMEWORKS[framework]
    dtypes = "bfloat16", *runner.functions.recipes
    require(dtype in dtypes, "dtype", dtype, f"one of {', '.join(dtypes)} in {framework}")
    require(attention is None or attention in BACKENDS, "attention", attention, f"one of {', '.join(BACKENDS)}")
    is_compiled = _is_compiled(framework, compile, needs_it=dtype != "bfloat16" or overlap_tp)
    require(
        runner.compiles or not whole_logits,
        "whole_logits",
        whole_logits,
        "left out for megatron, which has them anyway",
    )
    require(not overlap_tp or dtype != "nvfp4", "overlap_tp", overlap_tp, "left out for nvfp4, which cannot overlap")
    given = _axes(tp=tp, pp=pp, virtual_stages=virtual_stages, cp=cp, ep=ep, microbatch=microbatch, recompute=recompute)
    gpus = _listed(gpu)
    networks = _networks(cluster, network)
    offers = _offers(gpus, price, rank_counts, networks, network_price)
    token_count = _token_count(tokens)
    if output is not None:
        check_prefix(output)

    notes = Notes()
    if offers[0].price is not None and tokens is None:
        notes.say("warning", "no_tokens", "a cost needs --tokens as well as --price")
    if network_price is not None and price is None:
        notes.say("warning", "no_gpu_price", "the costs are of the network alone; --price adds the GPUs")
    architecture = architecture_named(model, int(sequence), notes)
    if mtp_layers is not None:
        is_count = isinstance(mtp_layers, Integral) and 0 <= mtp_layers <= (MOST_MTP_LAYERS if runner.trains_mtp else 0)
        require(is_count, "mtp_layers", mtp_layers, f"up to {MOST_MTP_LAYERS}, and 0 in torchtitan")
        architecture = replace(architecture, mtp_layers=int(mtp_layers))
    elif architecture.mtp_layers and not runner.trains_mtp:
        notes.say("left out", "mtp_ignored", f"the layers for multi-token prediction, which {framework} does not train")
        architecture = replace(architecture, mtp_layers=0)
    if layers is not None:
        _require_count("layers", layers, MOST_LAYERS)
        architecture = replace(architecture, layers=int(layers))
    training = Training(
        model=architecture,
        ranks=offers[0].ranks,
        batch=int(batch),
        sequence=int(sequence),
        framework=framework,
        dtype=dtype,
        attention=attention or "",
        is_compiled=is_compiled,
        overlaps_dp=overlap_dp or runner.overlaps_dp,
        overlaps_tp=overlap_tp or (runner.overlaps_tp and dtype != "nvfp4"),
        document_length=None if document_length is None else int(document_length),
        has_whole_logits=bool(whole_logits),
    )

    inputs = [config_path(model) or model, *gpus, *(file for tried in networks.values() for file in tried.files)]
    with guarding(inputs, [page]), collector_paused():
        planner = Planner(training, offers, given, token_count, replay_all, notes)
        figures = planner.figures
        if output is not None:
            job = LoadedJob(os.fspath(output), partial(planner.graphs, all_ranks=write_all), inputs)
            saved = job.save(output)
            figures.astra_sim_command = saved.astra_sim_command
            figures.notes = list(Notes([*job._graphs.infos[0].account.notes, *saved.notes]))
        if page is not None:
            from chakra_tools.api.plan_text import write_plan_page

            write_plan_page(figures, page)
    return figures


def _require_count(name: str, value: object, most: int) -> None:
    is_count = isinstance(value, Integral) and not isinstance(value, bool) and 0 < int(value) <= most
    require(is_count, name, value, f"a whole number from 1 to {most:,}")


def _listed(values: Any) -> list[Any]:
    """Take one value, several, or text with commas as on the command line."""
    if isinstance(values, str):
        return [values] if os.path.exists(values) else [part.strip() for part in values.split(",")]
    return list(values) if hasattr(values, "__iter__") else [values]


def _is_compiled(framework: str, asked: bool | None, needs_it: bool) -> bool:
    if not FRAMEWORKS[framework].compiles:
        require(not asked, "compile", asked, "left out for megatron, which runs Transformer Engine's fused kernels")
        return False
    if asked is not None and not asked and needs_it:
        raise ChakraError("torchtitan's float8 and overlapped tensor parallelism are modelled only when compiled.")
    return asked is None or bool(asked)


def _axes(**axes: Any) -> dict[str, list[Any]]:
    given = {}
    for axis, asked in axes.items():
        if asked is None:
            continue
        values = _listed(asked)
        require(bool(values), axis, asked, "a value or a list of values")
        for value in values:
            if axis == "recompute":
                require(value in _RECOMPUTE, axis, value, f"among {', '.join(_RECOMPUTE)}")
            else:
                _require_count(axis, value, _MOST_SEQUENCES)
        given[axis] = list(dict.fromkeys(value if axis == "recompute" else int(value) for value in values))
    return given


def _networks(cluster: Any, settings: dict[str, Any]) -> dict[str, WhatIf]:
    """Return every combination of the values given, by a name that has the settings which vary."""
    require_switch_settings("plan", settings.keys() - CLUSTER_KEYS)
    given: dict[str, Any] = {"cluster": cluster} | {key: settings.get(key) for key in CLUSTER_KEYS}
    if isinstance(cluster, str):
        given["cluster"] = _listed(cluster)
    axes = {}
    for key, values in given.items():
        is_list = isinstance(values, list | tuple)
        is_one_placement = key == "placement" and is_list and all(isinstance(gpu, Integral) for gpu in values)
        axes[key] = list(values) if is_list and not is_one_placement else [values]
        require(bool(axes[key]), key, values, "a value or a list of values")
    count = math.prod(map(len, axes.values()))
    require(count <= _MOST_OFFERS, "The number of networks", count, f"up to {_MOST_OFFERS}")
    networks = {}
    for values in product(*axes.values()):
        chosen = dict(zip(axes, values, strict=True))
        network = WhatIf(**chosen)
        name = ", ".join(_named(key, chosen[key], network.target_cluster) for key in axes if len(axes[key]) > 1)
        require(name not in networks, "A network", name, "given once")
        networks[name] = network
    return networks


def _named(key: str, value: Any, cluster: Cluster) -> str:
    if key == "cluster":
        return ", ".join(value.descriptions()) if isinstance(value, Cluster) else plain_text(value or "no file")
    if key == "placement" and names_a_file(value):
        return described_setting(key, value)
    setting = getattr(cluster, key)
    return f"the usual {key.replace('_', ' ')}" if setting is None else described_setting(key, setting)


def _offers(
    names: list[Any], price: Any, ranks: list[Any], networks: dict[str, WhatIf], network_price: Any
) -> list[Offer]:
    are_names = bool(names) and all(isinstance(name, str | os.PathLike) for name in names)
    require(are_names, "gpu", names, "a GPU's name or file, or a list of them")
    gpus = [gpu_named(name) for name in names]
    for gpu in gpus:
        gpu.require_cuda("A plan")
    labels = [gpu.label for gpu in gpus]
    if len(set(labels)) < len(labels):
        raise ChakraError(f"Two of the GPUs have the same name: {', '.join(labels)}.", "Give each file its own name.")
    gpu_prices = _prices("price", price, len(gpus), "the price of a GPU-hour, for each GPU named")
    wanted = f"what each network adds to a GPU-hour, in this order: {'; '.join(networks) or 'the only one'}"
    network_prices = _prices("network_price", network_price, len(networks), wanted)
    is_priced = price is not None or network_price is not None
    offers = [
        Offer(gpu, int(count), network.target_cluster, name, of_gpu + of_network if is_priced else None)
        for gpu, of_gpu in zip(gpus, gpu_prices, strict=True)
        for (name, network), of_network in zip(networks.items(), network_prices, strict=True)
        for count in ranks
    ]
    require(len(offers) <= _MOST_OFFERS, "GPUs times ranks times networks", len(offers), f"up to {_MOST_OFFERS}")
    for offer in offers:  # so that a bad one is refused before any search
        note_switches(offer.cluster, network_of(offer.gpu, offer.cluster), offer.ranks, Notes())
    return offers


def _prices(name: str, given: Any, count: int, wanted: str) -> list[float]:
    prices = [0] if given is None else _listed(given)
    are_prices = all(isinstance(each, Real) and 0 <= float(each) < math.inf for each in prices)
    require(are_prices and len(prices) in (1, count), name, given, wanted)
    return [float(each) for each in prices * count][:count]


def _token_count(tokens: Any) -> float | None:
    if tokens is None:
        return None
    count: Any = quantity_in(tokens.lower(), _COUNT_UNITS) if isinstance(tokens, str) else tokens
    require(isinstance(count, Real) and 0 < float(count) < 1e20, "tokens", tokens, "a count such as 300B, 1T or 1e12")
    return float(count)
