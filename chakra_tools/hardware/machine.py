"""What a graph records of the machine that it is meant for."""

from __future__ import annotations

from typing import Annotated

import msgspec

from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster
from chakra_tools.hardware.gpu import Gpu, gpu_of
from chakra_tools.records import DeviceProperties


class Machine(msgspec.Struct, frozen=True, omit_defaults=True):
    gpu: Gpu | None = None  # these two are what a prediction's times hold for
    cluster: Cluster = UNSPECIFIED
    planned: Cluster = UNSPECIFIED  # what `convert` was told to simulate, which need not be where the job ran
    # The rest lets a further prediction come out as if all changes had been asked for at once.
    traced_gpu: Gpu | None = None  # that the rank's kernels were moved from
    network_gpu: Gpu | None = None  # whose links the job kept, when only some ranks were moved
    asked: Cluster = UNSPECIFIED  # the part of `cluster` that the user gave, which another GPU does not replace
    link_speed: Annotated[float, msgspec.Meta(gt=0)] = 1.0  # how many times as fast all transfers were made

    def but(self, **changes: object) -> Machine:
        return msgspec.structs.replace(self, **changes)


def gpu_in(machine: Machine, devices: list[DeviceProperties], device_id: int = -1) -> tuple[Gpu | None, bool]:
    """Return a rank's GPU, and whether that is a guess."""
    if machine.gpu or not devices:
        return machine.gpu, False
    return gpu_of(device_in(devices, device_id))


def device_in(devices: list[DeviceProperties], device_id: int) -> DeviceProperties:
    """Return the device of that id, or else the first."""
    with_id = [device for device in devices if device.get("id") == device_id]
    return (with_id or devices or [{}])[0]
