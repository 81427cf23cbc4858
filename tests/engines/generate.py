"""A user's script. Arguments: jobs as JSON, and where to put the answers."""

import copy
import json
import os
import sys
from pathlib import Path

from tests.families import NEW_TOKENS, PROMPTS


def swap_gates(model):
    """As FP8 conversion leaves them: a new gate on the block, and a useless one, or none, on the runner."""
    for place, layer in enumerate(model.model.layers):
        old, layer.mlp.gate = layer.mlp.gate, copy.copy(layer.mlp.gate)
        old._parameters, old.updated_fp8_weight = {}, True
        layer.mlp.experts.gate = old if place % 2 else None


def run(
    prompts=PROMPTS,
    new_tokens=NEW_TOKENS,
    swap=False,
    all_logprobs=False,
    scored=False,
    reload=None,
    adapters=(),
    **arguments,
):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    from tests.real_vllm import inspecting_in_process
    from vllm_moe_plugin import report

    with inspecting_in_process():
        llm = LLM(max_logprobs=-1, **arguments)
    if scored:
        asked = SamplingParams(max_tokens=1, prompt_logprobs=0)
        replies = llm.generate([{"prompt_token_ids": each} for each in prompts], asked, use_tqdm=False)
        pairs = [zip(each.prompt_token_ids[1:], each.prompt_logprobs[1:], strict=True) for each in replies]
        scores = [place[token].logprob for each in pairs for token, place in each]
        return {"loss": -sum(scores) / len(scores)}
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, logprobs=-1 if all_logprobs else None)

    def outputs():
        chosen = [
            path and LoRARequest(path, number, path, is_3d_lora_weight=True)
            for number, path in enumerate(adapters, 1)
        ]
        inputs = [{"prompt_token_ids": each} for each in prompts]
        replies = llm.generate(inputs, greedy, use_tqdm=False, lora_request=chosen or None)
        return [reply.outputs[0] for reply in replies]

    first = outputs()
    answer = {"tokens": [each.token_ids for each in first]}
    if all_logprobs:
        steps = [each.logprobs[0] for each in first]
        answer["logprobs"] = [[step[token].logprob for token in sorted(step)] for step in steps]
    answer["report"] = report(llm)
    if reload:
        llm.collective_rpc("reload_weights", kwargs=dict(weights_path=reload))
        llm.reset_prefix_cache()
        answer["after the reload"] = [each.token_ids for each in outputs()]
    if swap:
        llm.apply_model(swap_gates)
        answer["after the swap"] = [each.token_ids for each in outputs()]
    return answer


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    Path(sys.argv[2]).write_text(json.dumps([run(**job) for job in json.loads(sys.argv[1])]))
