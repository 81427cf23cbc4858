"""Sample in many ways, with CPU mode's faster parts and without. Arguments: `LLM`'s as JSON, and a file."""

import collections
import json
import os
import sys
from pathlib import Path

SHARED_START = [(11 * place) % 97 + 1 for place in range(40)]
NEW_TOKENS = 6
WAYS = {
    "greedy": dict(temperature=0, logprobs=3, prompt_logprobs=1),
    "repetition": dict(temperature=0, repetition_penalty=30),
    "counts": dict(temperature=0, frequency_penalty=-2, presence_penalty=1.5),
    "seeded": dict(temperature=0.7, seed=5, logprobs=1),
    "cut": dict(temperature=1.5, seed=6, top_k=40, top_p=0.9, min_p=0.2),
    "biased": dict(temperature=0, logit_bias={7: 100, 8: 90}, stop_token_ids=[7], min_tokens=3),
    "allowed": dict(temperature=0, allowed_token_ids=[65, 66, 67], bad_words=["AA", "BB", "CC"]),
    "grammar": dict(temperature=0),
}
# Their lengths differ, some need several steps, and their ends repeat so that n-grams can draft.
PROMPTS = {name: SHARED_START + [3, 4, 5] * number for number, name in enumerate(WAYS)}


def replies(llm):
    from vllm import SamplingParams
    from vllm.sampling_params import StructuredOutputsParams

    asked = {name: SamplingParams(max_tokens=NEW_TOKENS, **way) for name, way in WAYS.items()}
    if llm.llm_engine.vllm_config.speculative_config:  # vLLM refuses these two beside a draft
        asked["cut"].min_p = 0.0
        del asked["biased"]
    asked["grammar"].structured_outputs = StructuredOutputsParams(regex="[0-9]{20}")
    prompts = [{"prompt_token_ids": PROMPTS[name]} for name in asked]
    llm.reset_prefix_cache()
    found = {}
    for name, reply in zip(asked, llm.generate(prompts, list(asked.values()), use_tqdm=False), strict=True):
        (output,) = reply.outputs
        places = [*(reply.prompt_logprobs or [])[1:], *(output.logprobs or [])]
        found[name] = {
            "tokens": list(output.token_ids),
            "ranks": [[token, each.rank] for place in places for token, each in place.items()],
            "logprobs": [each.logprob for place in places for each in place.values()],
            "cached": reply.num_cached_tokens,
        }
    return found


def run(arguments):
    from vllm import LLM

    from tests.real_vllm import inspecting_in_process

    with inspecting_in_process():
        llm = LLM(**arguments)

    from vllm_moe_plugin import patches
    from vllm_moe_plugin.integrations.vllm.host.numpy_kernels import NumpyKernel
    from vllm_moe_plugin.ops.backends.cpu import step

    launches = collections.Counter()
    launch = NumpyKernel.run

    def counted(kernel, *args, **kwargs):
        launches[kernel.interpreted.__name__] += 1
        launch(kernel, *args, **kwargs)

    NumpyKernel.run = counted
    fast = replies(llm)
    launched = dict(launches)

    patches.undo(["CPU mode's faster model runner"])
    step.takes = lambda *tensors: False
    plain = replies(llm)
    assert launches == launched, "the second run must use Triton's interpreter"
    return {"fast": fast, "plain": plain, "launched": launched}


if __name__ == "__main__":
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    Path(sys.argv[2]).write_text(json.dumps(run(json.loads(sys.argv[1]))))
