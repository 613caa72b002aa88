import pytest

from flowexec.compiler import codegen


@pytest.fixture
def fallbacks(monkeypatch):
    """The groups that have had to run unfused."""
    groups, unfused = [], codegen._unfused
    monkeypatch.setattr(codegen, "_unfused", lambda group: groups.append(group) or unfused(group))
    return groups
