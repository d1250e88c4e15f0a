import pytest

from helpers.workers.startup import preloaded


@pytest.fixture(autouse=True)
def audit_is_imported_once():
    """An audit starts about a dozen ranks, and these tests run many audits."""
    with preloaded(["helpers.auditing.auditor"]):
        yield
