"""What a graph records of the machine that it is meant for."""

from __future__ import annotations

import msgspec

from chakra_tools.hardware.cluster import UNSPECIFIED, Cluster
from chakra_tools.hardware.gpu import Gpu, gpu_of
from chakra_tools.records import DeviceProperties


class Machine(msgspec.Struct, frozen=True, omit_defaults=True):
    gpu: Gpu | None = None  # these two are what a prediction's times hold for
    cluster: Cluster = UNSPECIFIED
    planned: Cluster = UNSPECIFIED  # what `convert` was told to simulate, which need not be where the job ran

    def on(self, gpu: Gpu | None = None, cluster: Cluster | None = None) -> Machine:
        return Machine(gpu or self.gpu, cluster or self.cluster, self.planned)


def gpu_in(machine: Machine, devices: list[DeviceProperties], device_id: int = -1) -> tuple[Gpu | None, bool]:
    """Return a rank's GPU, and whether that is a guess."""
    if machine.gpu or not devices:
        return machine.gpu, False
    return gpu_of(next((device for device in devices if device.get("id") == device_id), devices[0]))
