from contextlib import closing

import pytest

from fog_gateway.site.history.database import HistoryDatabase


@pytest.fixture
def history(tmp_path):
    with closing(HistoryDatabase(tmp_path / "history.sqlite")) as database:
        yield database
