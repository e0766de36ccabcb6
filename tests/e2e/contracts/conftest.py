"""Each test of OpenStack runs against the lab and against a stand-in, so that the two cannot drift apart.

Kuryr runs in the lab meanwhile, so a test looks only at what it has made itself.
"""

import contextlib
from collections.abc import Iterator

import pytest
from contracts.clients import REAL_AND_RUST, Api, Cloud, connect
from contracts.project import Project


@pytest.fixture(scope="module", params=REAL_AND_RUST)
def cloud(request: pytest.FixtureRequest) -> Iterator[Cloud]:
    yield from connect(request.param)


@pytest.fixture(scope="module")
def neutron(cloud: Cloud) -> Api:
    return cloud.api("network")


@pytest.fixture(scope="module")
def octavia(cloud: Cloud) -> Api:
    return cloud.api("load-balancer")


@pytest.fixture(scope="module")
def project(neutron: Api) -> Iterator[Project]:
    """It is shared by a file's tests, because the real Neutron takes seconds to make and remove it."""
    with contextlib.closing(Project(neutron)) as project:
        yield project
