import pytest

from tests.auth.support import Person, issuing, open_shop


@pytest.fixture
def issuer():
    with issuing() as issuer:
        yield issuer


@pytest.fixture
def hasty_issuer():
    """Its tokens last three seconds."""
    with issuing(seconds=3) as issuer:
        yield issuer


@pytest.fixture
async def shop(issuer):
    async with open_shop(issuer) as shop:
        yield shop


@pytest.fixture
def person():
    return Person()
