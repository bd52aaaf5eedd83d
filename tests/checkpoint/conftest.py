import pytest

from distembed.table import transfer


@pytest.fixture
def small_chunks(monkeypatch):
    """Cuts even these tables into many pieces and files."""
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 1024)
