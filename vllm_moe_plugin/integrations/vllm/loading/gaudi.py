"""Choose a method for the integer checkpoints that vllm-gaudi would not load, or would rearrange."""

import os

from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase, RoutedExperts

from .... import settings
from ....runners.gaudi.platform import NATIVE_INT4
from ..upstream.methods import COMPRESSED_INT
from . import gptq, owning


def method_for(layer: RoutedExperts, build: owning.Build) -> FusedMoEMethodBase:
    if type(layer.quant_config).__name__ in ("AWQHPUConfig", "GPTQHPUConfig"):  # they know no experts
        from vllm.model_executor.layers.quantization.moe_wna16 import MoeWNA16Config

        stated = layer.vllm_config.model_config.hf_config.quantization_config

        def vllms_method() -> FusedMoEMethodBase:
            method = MoeWNA16Config.from_config(stated).get_quant_method(layer, layer.layer_name)
            return gptq.with_its_rule(layer, method)

        return _owned(vllms_method)

    method = owning.method_for(layer, build)
    if type(method).__name__ != f"HPU{COMPRESSED_INT}" or not settings.takes_weights():
        return method
    # We would run every expert of such a layer, and vllm-gaudi only the chosen ones.
    has_its_own_op = os.environ.get(NATIVE_INT4, "").lower() in ("1", "true")
    if has_its_own_op and not (layer.moe_config.is_act_and_mul or settings.reencodes()):
        return method
    vllms = next(kind for kind in type(method).__mro__ if kind.__name__ == COMPRESSED_INT)
    return _owned(lambda: vllms(method.weight_quant, method.input_quant, method.moe, layer.layer_name))


def _owned(build: owning.Build) -> FusedMoEMethodBase:
    method = owning.built_plain(build)
    return owning.left_as_loaded(method, owned=True) if "WNA16" in type(method).__name__ else method
