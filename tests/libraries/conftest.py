import pytest

from helpers.workers.startup import preloaded


@pytest.fixture(scope="module", autouse=True)
def libraries_imported_once(request):
    """Each rank of each launch would otherwise import them, which takes longer than its test."""
    with preloaded(request.module.PRELOADED):
        yield
