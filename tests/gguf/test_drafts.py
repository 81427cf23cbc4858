"""MTP layers draft from the model's own file or from one of their own, and are reloaded with the model."""

import functools

import pytest
from safetensors.torch import save_file
from vllm.model_executor.model_loader import get_model_loader
from vllm.v1.worker.gpu_worker import Worker

from tests.gguf.loaded import assert_same_weights, load_draft, own_weights_of, speculation, weights_of
from tests.gguf.originals import WITH_DRAFTS, save_original, tensors_in
from tests.gguf.test_converted import load_original
from tests.real_vllm import config_for, load
from tests.workers import worker_of

SEAM = pytest.mark.seam
SLOW = pytest.mark.slow


def draft_from(target, **options):
    return own_weights_of(load_draft(config_for(target, **speculation(**options))))


@pytest.mark.parametrize(
    "name", [pytest.param(each, marks=[] if each == "qwen3.5" else SLOW) for each in WITH_DRAFTS]
)
def test_a_draft_loads_as_from_safetensors_wherever_it_is(name, original, tmp_path):
    saved = original(name)
    expected = own_weights_of(load_draft(load_original(name, saved, **speculation())[1]))
    together = saved.converted(tmp_path / "together/model.gguf", "--fuse-qkv")
    assert_same_weights(draft_from(together), expected)

    target = saved.converted(tmp_path / "apart/M-F32.gguf", "--no-nextn")
    elsewhere = saved.converted(tmp_path / "elsewhere/draft.gguf", "--mtp")
    assert_same_weights(draft_from(target, model=str(elsewhere)), expected)
    assert_same_weights(draft_from(target, model=str(elsewhere), method=None), expected)
    elsewhere.rename(target.with_name("mtp-M-F32.gguf"))
    assert_same_weights(draft_from(f"{target.parent}:F32"), expected)


def test_what_cannot_draft_is_named(original, tmp_path):
    target = original("glm-4.5").converted(tmp_path / "model.gguf", "--no-nextn")
    anothers = original("qwen3.5").converted(tmp_path / "mtp-another.gguf", "--mtp")
    without_mtp = original("olmoe").converted(tmp_path / "olmoe.gguf")
    for model, options, message in [
        (target, speculation(), "has no MTP layers, and no mtp- file of its model lies beside it"),
        (
            target,
            speculation(model=str(anothers)),
            "its architecture is qwen35moe, and the model's is glm4moe",
        ),
        (target, speculation(model=str(target)), "cannot draft for model.gguf: it has no MTP layers"),
        (target, speculation(model=str(anothers), method="eagle"), "loads only as MTP layers"),
        (without_mtp, speculation(), "is olmoe, whose drafts do not load"),
        (anothers, {}, "holds only a draft's layers; pass the model's own file"),
    ]:
        with pytest.raises(ValueError, match=message):
            config_for(model, **options)


def test_a_draft_in_safetensors_is_not_taken_for_gguf(original, path):
    saved = original("qwen3.5")
    config = config_for(saved.converted(path, "--no-nextn"), **speculation(model=str(saved.folder)))
    with pytest.raises(ValueError, match=r"is no GGUF file, .* add \"draft_load_config\""):
        get_model_loader(config.load_config).download_model(config.speculative_config.draft_model_config)


def negated(folder):
    saved = save_original("glm-4.5", folder)
    save_file({name: -each for name, each in tensors_in(folder).items()}, folder / "model.safetensors")
    return saved


@pytest.mark.parametrize("apart", [pytest.param(False, marks=SEAM), pytest.param(True, marks=SLOW)])
def test_a_reload_brings_the_drafts_weights_too(apart, original, tmp_path):
    def converted(saved, folder, kind="q8_0"):
        if apart:
            saved.converted(tmp_path / folder / "mtp-M.gguf", "--outtype", kind, "--mtp")
        return saved.converted(tmp_path / folder / "M.gguf", "--outtype", kind, *["--no-nextn"] * apart)

    model, config = load(converted(original("glm-4.5"), "old"), **speculation())
    draft = load_draft(config)
    draft.model.embed_tokens = model.model.embed_tokens  # as vLLM shares them
    reload_weights = functools.partial(Worker.reload_weights, worker_of(model, config, draft))
    addresses = [each.data_ptr() for each in (*model.parameters(), *draft.parameters())]
    expected = {name: -each for name, each in weights_of(model).items()}
    expected_draft = {name: -each for name, each in own_weights_of(draft).items()}

    def assert_reloaded():
        assert_same_weights(weights_of(model), expected)
        assert_same_weights(own_weights_of(draft), expected_draft)
        assert addresses == [each.data_ptr() for each in (*model.parameters(), *draft.parameters())]

    reload_weights(None, str(converted(negated(tmp_path / "negated"), "new")))
    assert_reloaded()

    with pytest.raises(ValueError, match=r"\('F16', .*, and the model has \('Q8_0', .*; restart to serve it"):
        reload_weights(None, str(converted(original("glm-4.5"), "other", "f16")))
    assert_reloaded()

    for parameter in (*model.parameters(), *draft.parameters()):  # as a deep sleep leaves them
        parameter.data.zero_()
    reload_weights()
    assert_reloaded()
