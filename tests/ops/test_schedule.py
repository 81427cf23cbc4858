"""Slots grouped by expert, beside a stable sort, and the work that it takes."""

import random

import pytest
import torch
from triton.runtime.interpreter import TensorHandle

from ci.gpu_checks import poisoned_scratch
from vllm_moe_plugin.ops import Routing, route
from vllm_moe_plugin.ops.backends.triton import launch
from vllm_moe_plugin.ops.backends.triton.launches import empty_slots
from vllm_moe_plugin.ops.backends.triton.routing import FusedRouter
from vllm_moe_plugin.ops.backends.triton.scheduling import empty_schedule, schedule_launches
from vllm_moe_plugin.ops.spec import SharedSlots, local_rows


def scheduled(ids, experts, expert_map=None, heights=(16, 64), router=None):
    slots = empty_slots(ids.shape[1], experts, expert_map)._replace(ids=ids, id_strides=ids.stride())
    with poisoned_scratch():
        found = empty_schedule(slots, len(ids), heights)
        launches = list(schedule_launches(slots, len(ids), found, router))
    launch.run(launches, ids.device)
    return found, [each.name for each in launches]


def assert_is_a_stable_sort(found, local, heights=(16, 64)):
    local = local.flatten()
    order = [slot for slot in local.argsort(stable=True).tolist() if local[slot] >= 0]
    assert found.order[: len(order)].tolist() == order
    experts, counts = local[local >= 0].unique(return_counts=True)
    runs = list(zip(experts.tolist(), counts.tolist(), counts.cumsum(0).tolist(), strict=True))
    for listed, rows in zip((found.up_tiles, found.down_tiles), heights, strict=True):
        tiles = [
            [expert, start, end] for expert, count, end in runs for start in range(end - count, end, rows)
        ]
        assert listed[0, 0] == len(tiles) and listed[1 : 1 + len(tiles)].tolist() == tiles


@pytest.mark.parametrize("seed", range(12))
def test_any_batch(seed):
    pick = random.Random(seed)
    tokens, top_k = pick.choice([1, 17, 43, 130, 700]), pick.choice([1, 3, 8])
    count, expert_map = pick.choice([1, 5, 64, 160, 1024]), None
    ids = (torch.rand(top_k, tokens) ** pick.choice([1, 6]) * (count + 2)).long().T - 1  # -1 to count
    if seed % 3 == 0:
        expert_map = torch.randperm(count) - count // 2
    found, _ = scheduled(ids, count, expert_map)
    assert_is_a_stable_sort(found, local_rows(ids, expert_map, count))


@pytest.mark.parametrize("tokens", [1, 5, 16])
@pytest.mark.parametrize("routing", [Routing(3), Routing(6, "sigmoid", True, 4, 2, 2.5)], ids=str)
def test_a_small_batch_is_routed_and_scheduled_in_one_launch(tokens, routing):
    logits, bias, padding = torch.randn(tokens, 24), torch.randn(24), torch.arange(tokens) == 3
    router, expert_map = (
        FusedRouter(routing, SharedSlots(1)).launch(logits, bias, padding),
        torch.arange(25) - 9,
    )
    weights, ids = router.arguments["weights"], router.arguments["ids"]
    found, names = scheduled(ids, 16, expert_map, router=router)
    shares, chosen = route(logits, routing, bias, "reference")
    assert names == ["route_and_schedule"] and (ids[padding] == -1).all()
    assert torch.equal(ids[~padding, :-1], chosen[~padding]) and torch.allclose(weights[:, :-1], shares)
    assert_is_a_stable_sort(found, local_rows(ids, expert_map, 16))


def test_the_work_is_linear_in_slots(monkeypatch):
    """Every value that any operation of any program yields is counted."""
    made, work = TensorHandle.__post_init__, {}

    def counting(handle):
        made(handle)
        work[case] += handle.data.size

    monkeypatch.setattr(TensorHandle, "__post_init__", counting)
    for case in [(tokens, experts) for tokens in (1024, 8192) for experts in (32, 512)]:
        work[case], ids = 0, torch.randint(case[1], (case[0], 2))
        assert_is_a_stable_sort(scheduled(ids, case[1])[0], ids)
    each = {case: total / (2 * case[0]) for case, total in work.items()}
    print(each)
    assert max(each.values()) <= 1.1 * min(each.values())
