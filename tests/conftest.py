import gc
import os
from pathlib import Path

import pytest
from helpers import NASTY, SAMPLES, Trace
from hypothesis import HealthCheck, settings

from chakra_tools import convert_job
from chakra_tools.hardware import collective_time

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _collector_back_on():
    """Commands turn it off for good."""
    yield
    gc.enable()


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def paper_network(monkeypatch):
    """Round figures in place of the fitted ones. A large message's hop between nodes takes 2.8 times the latency."""
    attained = collective_time.BetweenNodes(
        nic_share=0.95,
        link_share=0.75,
        ring_relay_us=0,
        tree_relay_us=0,
        all_to_all_share=0.95,
        all_to_all_peer_us=2,
        send_gb_per_s=190,
        source="",
    )
    monkeypatch.setattr(collective_time, "between_nodes", lambda: attained)


@pytest.fixture
def trace(tmp_path):
    return Trace(tmp_path)


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """The synthetic sample's graphs. Read only."""
    prefix = tmp_path_factory.mktemp("sample") / "job"
    assert convert_job(SAMPLES / "synthetic-gpu", prefix, jobs=1).ok
    return prefix


@pytest.fixture(scope="session")
def nasty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nasty")
    Trace(folder / "t", world=1).op(NASTY, 0, 500).launch(NASTY, 5, 10, 900).write()
    convert_job(folder / "t", folder / "job")
    return folder / "job"


@pytest.fixture(scope="session")
def public():
    folder = os.environ.get("CHAKRA_PUBLIC_TRACES")
    if not folder:
        pytest.skip("CHAKRA_PUBLIC_TRACES is not set")
    return Path(folder)
