"""`auto` leaves room for a draft, which vLLM loads after the pool has been made."""

import re
import weakref
from unittest import mock

import pytest

from tests.families import build
from tests.gguf.loaded import MTP, load_draft
from tests.gguf.originals import save_original
from tests.pairs import checkpoints
from tests.pairs.cases import Case
from tests.real_vllm import load
from vllm_moe_plugin.integrations.vllm.loading import offload
from vllm_moe_plugin.integrations.vllm.loading.budget import CardMemory
from vllm_moe_plugin.settings import RESIDENT

pytestmark = pytest.mark.seam


@pytest.fixture
def budgets(monkeypatch):
    """Each budget that a load works out."""
    monkeypatch.setenv(RESIDENT, "auto")
    found = []
    budget_of = offload.budget_of

    def kept(*given):
        found.append(budget_of(*given))
        return found[-1]

    monkeypatch.setattr(offload, "budget_of", kept)
    return found


def own_bytes(draft):
    """Less its embedding and its output matrix, which vLLM replaces with the target's."""
    shared = ("embed_tokens.weight", "head.weight")
    return sum(each.nbytes for name, each in draft.named_parameters() if not name.endswith(shared))


def test_an_mtp_draft_takes_its_room_from_the_pool(tmp_path, budgets, monkeypatch):
    path, _ = checkpoints.save(Case("CPU", "bf16", ("MTP",)), tmp_path / "model", seed=0)
    _, config = load(path, speculative_config=MTP)
    (budget,) = budgets
    assert budget.draft == pytest.approx(own_bytes(load_draft(config)), rel=0.01)

    # A card with room for all but a byte is too small, and only because of the draft.
    card = budget.experts + budget.all_but_experts - 1
    monkeypatch.setattr(offload, "_card_memory", lambda _: CardMemory(2 * card, available=card))
    assert load(path)[0].moe_plugin.pool is None
    with pytest.raises(offload.Refusal, match=r"no room for a pool.* for the draft"):
        load(path, speculative_config=MTP)


def test_a_gguf_draft_is_counted_with_the_weights_that_its_loader_makes(tmp_path, budgets):
    saved = save_original("glm-4.5", tmp_path / "original")
    _, config = load(saved.converted(tmp_path / "model.gguf", "--outtype", "q8_0"), speculative_config=MTP)
    draft = load_draft(config)
    kept = [each for name, each in draft.named_parameters() if not re.search(r"embed_tokens|\.head\.", name)]
    assert budgets[0].draft == pytest.approx(sum(each.nbytes for each in kept), rel=0.01)


def test_a_whole_model_as_the_draft_is_counted_and_then_freed(tmp_path, budgets, monkeypatch):
    monkeypatch.setenv(RESIDENT, "0.5")
    build("olmoe", num_hidden_layers=4).save_pretrained(tmp_path / "target")
    twin = build("mixtral", num_hidden_layers=1)
    twin.save_pretrained(tmp_path / "draft")
    built = []
    build_draft = offload.build_draft

    def watched(*given):
        draft = build_draft(*given)
        built.extend(weakref.ref(each) for each in draft.model.parameters())
        return draft

    monkeypatch.setattr(offload, "build_draft", watched)
    draft = dict(method="draft_model", model=str(tmp_path / "draft"), num_speculative_tokens=1)
    _, config = load(tmp_path / "target", speculative_config=draft)
    assert budgets[0].draft == pytest.approx(4 * twin.num_parameters(), rel=0.2)
    assert built and all(each() is None for each in built)
    assert not any("draft" in name for name in config.compilation_config.static_forward_context)


def test_a_draft_that_cannot_be_sized_does_not_stop_the_target(tmp_path, budgets, monkeypatch, log):
    path, _ = checkpoints.save(Case("CPU", "bf16", ("MTP",)), tmp_path / "model", seed=0)
    monkeypatch.setattr(offload, "build_draft", mock.Mock(side_effect=KeyError("novel")))
    load(path, speculative_config=MTP)
    assert budgets[0].draft == 0 and any("the draft's size is unknown" in line for line in log)
