from functools import cache

import pytest

from tests.support.vision import save_seer


@pytest.fixture(scope="session")
def seer(tmp_path_factory):
    return cache(lambda family, **kind: save_seer(tmp_path_factory.mktemp(family), family, **kind))
