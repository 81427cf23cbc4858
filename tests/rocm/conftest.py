import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.stand_ins import rocm


@pytest.fixture(scope="session")
def on_rocm():
    """Calls a function in a process that has the target's platform. Only the latest process is kept."""
    pools = {}

    def call(target, function, *arguments):
        if target not in pools:
            while pools:
                pools.popitem()[1].shutdown()
            pools[target] = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn"), rocm.install, (target,)
            )
        return pools[target].submit(function, *arguments).result()

    yield call
    for pool in pools.values():
        pool.shutdown()
