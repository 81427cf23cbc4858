"""Each pair of features equals transformers, or is refused by name before any weight is read."""

import multiprocessing
import random
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from tests.pairs.cases import CASES, FEATURES, IN_THE_TABLE, Case

# Faults that have been found between two features, and a seeded sample of the rest.
ALWAYS = [
    Case("ROCm", "CT MXFP4", ("TP", "LoRA")),
    Case("ROCm", "FP8", ("EPLB", "direct reload")),
    Case("ROCm", "CT MXFP4", ("LoRA", "sleep")),
    Case("ROCm", "FP8", ("DP",)),
    Case("ROCm", "bf16", ("planned update",)),
]
QUICK = {*ALWAYS, *random.Random(0).sample(CASES, 6)}


def marked(case):
    group = pytest.mark.xdist_group("gfx942" if case.platform == "ROCm" else "ranks")
    return pytest.param(case, id=str(case), marks=[group, *([] if case in QUICK else [pytest.mark.slow])])


@pytest.fixture(scope="module")
def in_a_new_process():
    """Ranks are forked from it, so it must have joined no process group."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda function, *arguments: pool.submit(function, *arguments).result()


@pytest.mark.parametrize("case", [marked(case) for case in CASES])
def test_pair(case, on_rocm, in_a_new_process):
    if case.platform == "ROCm":
        on_rocm("gfx942 with no process group", run, case)
    else:
        in_a_new_process(run, case)


def test_each_feature_that_can_be_served_is_among_the_pairs():
    from vllm_moe_plugin.integrations.vllm.upstream.features import FEATURES as TABLE
    from vllm_moe_plugin.integrations.vllm.upstream.features import Mode

    # The rest are vLLM's own kernels and offloading, which other tests take one at a time.
    vllms_own = {"another dispatch", "fused shared experts", "monolithic kernel", "a named vLLM kernel"}
    vllms_own |= {"vLLM's offloading", "vLLM's prefetching"}
    served = {name for name, feature in TABLE.items() if feature.allows is not Mode.NONE}
    assert served - vllms_own == IN_THE_TABLE.keys() and set(IN_THE_TABLE.values()) <= set(FEATURES)
    assert set(ALWAYS) <= set(CASES)


def run(case):
    from tests import adapters, ranks
    from tests.pairs import checkpoints, server  # noqa: F401  (before the fork, so that it is imported once)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        versions = []
        for seed in range(2 if case.update else 1):
            path, twin = checkpoints.save(case, folder / str(seed), seed)
            adapted = None
            if case.has("LoRA"):  # the same adapter each time
                adapted = adapters.adapted(twin, folder / "adapter", 5, **adapters.ON_EXPERTS)
            versions.append((path, twin, adapted))
        ranks.forked(case.tp_size * case.dp_size, serve, case, versions, folder / "adapter")


def serve(case, versions, adapter):
    from tests.pairs import server

    path, twin, adapted = versions[0]
    platform = server.on_rocm if case.platform == "ROCm" else server.on_gaudi
    with platform(case) as patch:
        if case.refusal:
            with nothing_is_read(), pytest.raises(Exception, match=case.refusal):
                server.Server(case, path, adapter, patch)
            return
        served = server.Server(case, path, adapter, patch)
        served.check(twin, adapted)
        if case.has("sleep"):
            served.sleep_and_wake()
            served.check(twin, adapted)
        if not case.update:
            return
        new_path, new_twin, new_adapted = versions[1]
        if case.update_refusal:
            with pytest.raises(Exception, match=case.update_refusal):
                served.update(new_path, new_twin)
            served.check(twin, adapted)
        else:
            drafts_too = served.update(new_path, new_twin)
            served.check(new_twin, new_adapted, None if drafts_too else twin)


def nothing_is_read():
    from vllm_moe_plugin.integrations.vllm.loading.experts import PluginRoutedExperts

    return mock.patch.object(PluginRoutedExperts, "load_tensor", side_effect=SystemExit("a weight was read"))
