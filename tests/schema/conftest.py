import pytest

from tests.schema.engine import Engine


@pytest.fixture(scope="session")
def engine():
    with Engine() as running:
        yield running
