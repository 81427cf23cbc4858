import inspect
from pathlib import Path

import pytest
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tests.real_vllm import Block, config_for, step
from tests.samples import assert_close
from vllm_moe_plugin import patches

pytestmark = pytest.mark.seam
RECORDS = [patch for group in patches.GROUPS.values() for patch in group]


def targets():
    places = [patch.place() for patch in RECORDS]
    return [
        owner.get(name) if type(owner) is dict else inspect.getattr_static(owner, name, 0)
        for owner, name in places
    ]


def test_applying_twice_does_nothing_and_undoing_restores(unpatched):
    original = targets()
    assert patches.apply(patches.GROUPS) is None
    applied = targets()
    assert all(new is not old for new, old in zip(applied, original, strict=True))
    assert patches.apply(patches.GROUPS) is None and targets() == applied
    patches.undo(patches.GROUPS)
    assert targets() == original


def test_an_adopted_layer_is_upstreams_again_after_undoing(unpatched):
    patches.apply(patches.GROUPS)
    block = Block(config := config_for()).adopted()
    patches.undo(["runner"])
    x = block.tokens(3)
    with pytest.raises(AssertionError, match="Forward context is not set"):
        block(x)
    with step(config):
        assert_close(block(x), block.expected(x))


@pytest.mark.parametrize(
    ("move", "said"),
    [
        (lambda patch: patch.delattr(MoERunner, "_forward_impl"), "_forward_impl has moved"),
        (lambda patch: patch.setattr(MoERunner, "_forward_impl", lambda self, x: x), "takes (self, x), not"),
        (
            lambda patch: patch.setattr(MoERunner, "forward", lambda self, hidden_states, router_logits: 0),
            "no longer",
        ),
        (lambda patch: patch.setattr(patches.metadata, "version", lambda _: "0.29.1+rocm700"), "is 0.29.1"),
    ],
)
def test_a_moved_seam_or_another_version_means_no_patch(unpatched, move, said):
    with pytest.MonkeyPatch.context() as patch:
        move(patch)
        before = targets()
        assert said in patches.apply(patches.GROUPS)
        assert targets() == before


def test_the_docs_list_the_records():
    page = Path(__file__).parents[2] / "docs/patches.md"
    assert page.read_text() == patches.manual_page(), "run `make docs`"
