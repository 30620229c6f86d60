import pytest


@pytest.fixture(scope="session")
def site():
    from tests.e2e.hosts.site import prepare_site

    prepare_site()


@pytest.fixture(scope="module")
def boot(site):
    """boot(n) starts n hosts, which go down with the module."""
    from tests.e2e.hosts.site import HOST_NAMES, Host

    hosts = []

    def start(count):
        hosts.extend(Host(name) for name in HOST_NAMES[:count])
        return list(hosts)

    yield start
    for host in hosts:
        host.power_off()
