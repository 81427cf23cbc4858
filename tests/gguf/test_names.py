"""Every name that `vllm serve` takes finds the file that llama.cpp would, and reads only its header."""

import os
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_api
from vllm.transformers_utils import repo_utils

from tests import llama_cpp
from tests.gguf.hub import REPOSITORY, serving
from tests.gguf.loaded import assert_same_weights, load_draft, speculation, weights_of
from tests.gguf.originals import save_original
from tests.gguf.vocabularies import Vocabulary
from tests.gguf_files import save_gguf, tiny
from tests.real_vllm import config_for, load
from vllm_moe_plugin.integrations.gguf.file import HubOptions, choice, opened
from vllm_moe_plugin.integrations.gguf.model.families import config_of

IN_PARTS = ["Q8_0/M-Q8_0-00001-of-00002.gguf", "Q8_0/M-Q8_0-00002-of-00002.gguf"]
SIDECARS = ["M-Q8_0.imatrix.gguf", "dflash-M-Q8_0.gguf", "eagle3-M-Q8_0.gguf", "mmproj-Q8_0.gguf"]
# A repository's other files, the type that is asked for, and the files that must be chosen.
CHOICES = [
    (["mtp-M-Q8_0.gguf", "M-Q4_K_M.gguf"], "Q8_0", IN_PARTS),
    (SIDECARS, "Q8_0", ["Z-Q8_0.gguf"]),
    (["M-Q8_0.gguf"], "Q4_K_M", ["Q4_K_M.gguf"]),
    (["M-Q4_K_S.gguf"], "Q4_K_M", ["M-Q4_K_M-imat.gguf"]),
    ([], "Q8_0", ["M-Q8_0-MTP.gguf"]),
    (["M-IQ4_XS.gguf"], "q4_K_m", ["m.Q4_k_M.gguf"]),
    (["M-BF16.gguf"], "F16", ["M-F16.gguf"]),
    (["M-Q4_K.gguf"], "UD-Q4_K_XL", ["M-UD-Q4_K_XL.gguf"]),
    (["A-BF16.gguf", "B-Q8_0.gguf"], "", ["M-Q4_K_M.gguf"]),
    (["A-BF16.gguf"], "", ["M-Q8_0.gguf"]),
    (["A-mmproj.gguf", "Z-F16.gguf"], "", ["M-MXFP4.gguf"]),
    (["M-Q4_K_M.gguf", "mtp-M-Q4_K.gguf"], "Q4_K", []),
]
# The other drafts beside a model in IN_PARTS, and the one that must be chosen.
DRAFTS = [
    (["mtp-M-BF16.gguf", "mtp-M-Q4_0.gguf"], "mtp-M-Q8_0.gguf"),
    (["mtp-M-BF16.gguf", "mtp-M-Q2_K.gguf"], "mtp-M-Q6_K.gguf"),
    (["mtp-M-Q8_0.gguf", "Q4_0/mtp-M-Q8_0.gguf"], "Q8_0/mtp-M-BF16.gguf"),
]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Every client in this process is pointed at it."""
    with serving(tmp_path / "repository") as hub:
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(repo_utils.hf_api(), "endpoint", hub.url)
        repo_utils.list_repo_files.cache_clear()
        yield hub


@pytest.mark.parametrize(("others", "file_type", "expected"), CHOICES)
def test_the_choice_of_a_model(others, file_type, expected):
    chosen = choice.choose_model(sorted(others + expected), file_type)
    assert (choice.part_names(chosen) if chosen else []) == expected


def test_a_type_after_an_underscore_is_the_second_choice():
    assert choice.choose_model(["A_Q8_0.gguf", "M-Q8_0.gguf"], "Q8_0") == "M-Q8_0.gguf"
    assert choice.choose_model(["A_Q8_0.gguf"], "Q8_0") == "A_Q8_0.gguf"


@pytest.mark.parametrize(("others", "expected"), DRAFTS)
def test_the_choice_of_a_draft(others, expected):
    assert choice.beside(sorted([*others, expected, *IN_PARTS]), IN_PARTS[0], choice.DRAFT)[0] == expected


def fetched_by_llama_cpp(hub, names, file_type, *flags):
    """The files hold no model, so it stops once it has them."""
    for name in names:
        (hub.folder / name).parent.mkdir(exist_ok=True)
        (hub.folder / name).write_text("no model")
    name = f"{REPOSITORY}:{file_type}".removesuffix(":")
    command = [
        llama_cpp.tool("llama-server"),
        "-hf",
        name,
        "--no-mmproj",
        "--host",
        "127.0.0.1",
        "--port",
        "0",
    ]
    environment = dict(
        MODEL_ENDPOINT=hub.url, LLAMA_CACHE=hub.folder.parent / "llama", HOME=hub.folder.parent
    )
    subprocess.run([*command, *flags], env=environment, capture_output=True, timeout=120)
    return sorted(hub.sent)


@pytest.mark.slow
@pytest.mark.parametrize(("others", "file_type", "expected"), CHOICES)
def test_llama_cpp_chooses_the_same_model(others, file_type, expected, hub):
    assert fetched_by_llama_cpp(hub, others + expected, file_type) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("others", "expected"), DRAFTS)
def test_llama_cpp_chooses_the_same_draft(others, expected, hub):
    fetched = fetched_by_llama_cpp(hub, [*others, expected, *IN_PARTS], "Q8_0", "--spec-type", "draft-mtp")
    assert fetched == sorted([*IN_PARTS, expected])


@pytest.mark.seam
def test_only_the_chosen_files_are_downloaded(hub, original, monkeypatch, log):
    saved = original("glm-4.5")
    first = saved.converted(hub.folder / "F32/M-F32.gguf", "--no-nextn", "--split-max-tensors", "30")
    saved.converted(hub.folder / "mtp-M-F32.gguf", "--mtp")
    (hub.folder / "mmproj-F32.gguf").write_text("a projector")
    expected = weights_of(load(first)[0])

    model, config = load(f"{REPOSITORY}:f32", skip_tokenizer_init=False)
    assert_same_weights(weights_of(model), expected)
    assert sorted(hub.sent) == [f"F32/M-F32-0000{part}-of-00002.gguf" for part in (1, 2)]
    assert config.model_config.served_model_name == f"{REPOSITORY}:f32"
    assert "moe plugin: mmproj-F32.gguf is not loaded, so the model takes only text" in log

    load_draft(config_for(REPOSITORY, **speculation()))
    assert f"moe plugin: the draft is in {REPOSITORY}/mtp-M-F32.gguf" in log

    hub.sent.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for name in (f"{REPOSITORY}:F32", REPOSITORY, f"{REPOSITORY}/F32/M-F32-00002-of-00002.gguf"):
        assert opened(name).tensors.keys() == opened(first).tensors.keys()
        assert config_for(name).load_config.load_format == "moe_gguf"
    assert not hub.sent


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its header takes several fetches, and its config needs the values of one small tensor."""
    folder = tmp_path_factory.mktemp("gemma")
    words = Vocabulary(words=tuple(f"word{number}" for number in range(12000)))
    saved = save_original("gemma-4", folder / "original", words, hidden_size=256)
    return saved.converted(folder / "M-F32.gguf")


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_only_the_header_is_read(honours_ranges, gemma, hub, tmp_path):
    os.link(gemma, hub.folder / gemma.name)
    hub.honours_ranges = honours_ranges
    local = opened(gemma)
    remote = opened(f"{REPOSITORY}:F32")
    assert remote.values == local.values and config_of(remote) == config_of(local)
    assert [each.shape for each in remote.tensors.values()] == [each.shape for each in local.tensors.values()]
    assert config_for(f"{REPOSITORY}:F32").model_config.hf_config.vocab_size > 12000
    assert not list((tmp_path / "hub").rglob("*.gguf"))
    if honours_ranges:
        header_bytes = min(each.start for each in local.tensors.values())
        hub.sent.clear()
        config_of(opened(f"{REPOSITORY}:F32"))
        assert 1 << 18 < header_bytes < hub.sent[gemma.name] < 2 * header_bytes < gemma.stat().st_size / 10


def test_reading_a_header_imports_no_framework(gemma, hub, tmp_path):
    os.link(gemma, hub.folder / gemma.name)
    script = f"""
import sys
from vllm_moe_plugin.integrations.gguf.file import opened
from vllm_moe_plugin.integrations.gguf.model.families import config_of
from vllm_moe_plugin.integrations.gguf.model.parsers import parsers_for
file = opened("{REPOSITORY}")
print(parsers_for(config_of(file)["model_type"], file.chat_template).tool_calls)
assert not {{"vllm", "transformers"}} & sys.modules.keys()
"""
    environment = os.environ | dict(HF_ENDPOINT=hub.url, HF_HOME=str(tmp_path), HF_HUB_DISABLE_TELEMETRY="1")
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True) == "gemma4\n"


def test_a_private_repository_needs_its_token(hub):
    save_gguf(tiny("olmoe"), hub.folder / "M-F32.gguf")
    hub.token = "a-token-for-this-test"
    assert opened(REPOSITORY, HubOptions(token=hub.token)).downloaded().architecture == "olmoe"
    with pytest.raises(ValueError, match=r"(?s)not in the cache, and the hub does not list it .* HF_TOKEN"):
        opened(REPOSITORY, HubOptions(cache_dir=str(hub.folder.parent / "empty")))


def test_what_is_wrong_on_the_hub_is_named_before_any_download(hub):
    first = save_gguf(tiny("olmoe"), hub.folder / "M-F32.gguf", split_max_tensors=20)
    os.truncate(save_gguf(tiny("olmoe"), hub.folder / "M-F16.gguf"), 20000)
    first.with_name("M-F32-00002-of-00002.gguf").unlink()
    save_gguf(tiny("olmoe"), hub.folder / "mmproj-F16.gguf", architecture="clip")
    for name, message in [
        (
            f"{REPOSITORY}:Q4_K_M",
            "no GGUF file of type Q4_K_M; give the type in one of its names: M-F16.gguf",
        ),
        (f"{REPOSITORY}:F32", f"{REPOSITORY}/M-F32-00002-of-00002.gguf is missing"),
        (f"{REPOSITORY}:F16", "M-F16.gguf is truncated at 20,000 bytes"),
        (f"{REPOSITORY}/mmproj-F16.gguf", "is a vision projector"),
        ("owner/another:F16", "owner/another is not in the cache, and the hub does not list it"),
    ]:
        with pytest.raises(ValueError, match=message):
            config_for(name)


def test_a_folder_is_gguf_only_if_it_has_no_other_weights(tmp_path):
    save_gguf(twin := tiny("olmoe"), tmp_path / "M-F32.gguf")
    assert config_for(tmp_path).load_config.load_format == "moe_gguf"
    twin.save_pretrained(tmp_path)
    assert config_for(tmp_path).load_config.load_format == "auto"
    assert config_for(f"{tmp_path}:F32").load_config.load_format == "moe_gguf"
