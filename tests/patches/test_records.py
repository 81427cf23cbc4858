import inspect
from pathlib import Path

import pytest
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.fused_moe.runner.moe_runner import MoERunner

from tests.real_vllm import config_for
from vllm_moe_plugin import patches
from vllm_moe_plugin.patches import scoped

pytestmark = pytest.mark.seam
RECORDS = [
    patch for group in patches.GROUPS.values() if group.is_needed() and not group.scoped for patch in group
]


def targets():
    places = [holder for patch in RECORDS for holder in patch.holders()]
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


@pytest.mark.parametrize("group", [scoped.NO_KERNEL, scoped.NOT_MARLIN, scoped.NO_LINEAR_KERNEL])
def test_a_scoped_group_is_undone_even_by_a_failure(group):
    def found():
        return [getattr(*holder) for patch in group for holder in patch.holders()]

    before = found()
    with pytest.raises(ZeroDivisionError), group.applied():
        assert all(new != old for new, old in zip(found(), before, strict=True))
        raise ZeroDivisionError
    assert found() == before


def test_serving_imports_no_mock():
    package = Path(patches.__file__).parents[1]
    sources = [path for part in package.iterdir() if part.name != "tools" for path in part.rglob("*.py")]
    assert len(sources) > 100 and not [path for path in sources if "unittest" in path.read_text()]


def test_lora_still_finds_a_models_own_runner():
    config_for()
    own = type("OwnRunner", (MoERunner,), {})
    assert issubclass(own, op_registry_oot["MoERunner"]) and not issubclass(
        own, op_registry_oot["TransformersMoERunner"]
    )


def rename_a_selector(patch):
    for owner, name in scoped.NO_KERNEL[0].holders():
        patch.delattr(owner, name)


@pytest.mark.parametrize(
    ("move", "said"),
    [
        (lambda patch: patch.delattr(MoERunner, "_forward_impl"), "no attribute '_forward_impl'"),
        (rename_a_selector, "select_wna16_moe_backend has moved"),
        (lambda patch: patch.setitem(op_registry_oot, "MoERunner", object), "another plugin has registered"),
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
    page = Path(__file__).parents[2] / "docs/developers/patches.md"
    assert page.read_text() == patches.manual_page(), "run `make docs`"


def test_no_record_stands_in_for_a_hook_that_vllm_has():
    from vllm import __version_tuple__ as version

    assert patches.GROUPS["updates"].is_needed() == (version[:2] < (0, 34))
    assert patches.GROUPS["sleep"].is_needed() == (version[:2] < (0, 35))
