"""In the child process: choose the parsers for a model's tool calls and its reasoning."""

import json
from pathlib import Path

from vllm.transformers_utils.repo_utils import get_hf_file_bytes

from ...integrations.gguf.model.parsers import Parsers, parsers_for
from ..config import CONFIG, REPOSITORY
from ..inspect_model import Engine

# Families that the GGUF loader lacks, and so its table too. Each has one format.
WITHOUT_GGUF = (
    Parsers("DeepSeek V3.2", ("deepseek_v32",), (), "deepseek_v32", "deepseek_v3"),
    Parsers("GLM-5", ("glm_moe_dsa",), (), "glm47", "glm45"),
    Parsers("Nemotron 3", ("nemotron_h",), (), "qwen3_coder", "nemotron_v3"),
    Parsers("Step 3.5", ("step3p5",), (), "step3p5", "step3p5"),
)


def parser_flags(engine: Engine) -> tuple[str, ...]:
    """Return the flags for `vllm serve`, or none if the model's format is not known."""
    model = engine.config.model_config
    template = engine.gguf_file.chat_template if engine.is_gguf else _chat_template(engine.question.model)
    for model_type in (model.hf_config.model_type, model.hf_text_config.model_type):
        others = (row for row in WITHOUT_GGUF if model_type in row.model_types)
        parsers = parsers_for(model_type, template) or next(others, None)
        if parsers:
            return tuple(parsers.flags())
    return ()


def _chat_template(model: str) -> str:
    """Return the template for a chat with tools, from wherever transformers would take it."""
    for name in ("additional_chat_templates/tool_use.jinja", "chat_template.jinja"):
        if text := _read(model, name):
            return text
    for name in ("chat_template.json", "tokenizer_config.json"):
        try:
            template = json.loads(_read(model, name) or "{}").get("chat_template")
        except ValueError as error:
            raise ValueError(f"its {name} cannot be read ({error}); download it again") from error
        if isinstance(template, list):
            by_name = {each["name"]: each["template"] for each in template}
            template = by_name.get("tool_use") or by_name.get("default")
        if template:
            return template
    return ""


def _read(model: str, name: str) -> str:
    """Return the text of one of a model's files, or nothing if it has none of that name."""
    if REPOSITORY.fullmatch(model):
        content = get_hf_file_bytes(name, model)
    else:
        path = Path(model.removesuffix(f"/{CONFIG}"), name)
        content = path.read_bytes() if path.is_file() else None
    return (content or b"").decode("utf-8-sig", errors="replace")
