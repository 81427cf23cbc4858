"""Each tensor's name in the original checkpoint, and the tensors that it is restored from."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ..file import GgufFile
from . import restoring
from .families import config_of, family_of
from .restoring import Restore

# From the file's names to the checkpoint's. A name with no ending holds for `.weight` and `.bias` alike.
# An empty name drops the tensor. A family's own `names` come first.
OUTSIDE_LAYERS = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
IN_A_LAYER = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_sinks.weight": "self_attn.sinks",
    # Latent attention.
    "attn_q_a": "self_attn.q_a_proj",
    "attn_q_a_norm": "self_attn.q_a_layernorm",
    "attn_q_b": "self_attn.q_b_proj",
    "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
    "attn_kv_a_norm": "self_attn.kv_a_layernorm",
    "attn_kv_b": "self_attn.kv_b_proj",
    # Linear attention.
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    # The feed-forward block.
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    "ffn_gate_shexp": "mlp.shared_experts.gate_proj",
    "ffn_up_shexp": "mlp.shared_experts.up_proj",
    "ffn_down_shexp": "mlp.shared_experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    # An MTP layer's own. It shares the target's embedding and output matrix.
    "nextn.eh_proj": "eh_proj",
    "nextn.enorm": "enorm",
    "nextn.hnorm": "hnorm",
    "nextn.shared_head_norm": "shared_head.norm",
    "nextn.embed_tokens": "",
    "nextn.shared_head_head": "",
}
IN_A_SEPARATE_DRAFT = {
    "nextn.eh_proj": "fc",
    "nextn.enorm": "pre_fc_norm_embedding",
    "nextn.hnorm": "pre_fc_norm_hidden",
    "nextn.shared_head_norm": "norm",
}
# Tensors that the converter cuts in two: the first half's name, the second's, and the whole's.
HALVES = {
    "attn_k_b": ("attn_v_b", "self_attn.kv_b_proj"),
    "attn_qkv": ("attn_gate", "linear_attn.in_proj_qkvz"),
}
IN_A_BLOCK = re.compile(r"blk\.(\d+)\.(.+)")
EXPERTS = re.compile(r"ffn_(gate|up|down|gate_up)_exps\.(weight|bias)")


class Origin(NamedTuple):
    """How to get one of the checkpoint's tensors: call `restore` with the values of `tensors`."""

    tensors: tuple[str, ...]
    restore: Restore
    moves_columns: bool = False  # else it moves only whole rows, and so can restore packed ones too


class Layout:
    """The place in the model of each of a file's tensors. A file with any other tensor is refused."""

    def __init__(self, file: GgufFile, of_the_draft: bool = False) -> None:
        self.file = file
        self.config = config_of(file)
        self.origins: dict[str, Origin] = {}  # by the checkpoint's name, for all but the routed experts
        self.experts: dict[int, set[str]] = {}  # by layer
        self.drafting = [name for name in file.tensors if self._only_drafts(name)]
        self._family = family_of(file)
        self._placed: set[str] = set()
        names = [name for name in file.tensors if self._only_drafts(name) == of_the_draft]
        for name in names:
            self._place(name)
        self._refuse_any_other(names)

    def _only_drafts(self, name: str) -> bool:
        in_a_block = IN_A_BLOCK.fullmatch(name)
        if in_a_block is None:
            return False
        return self.config["num_hidden_layers"] <= int(in_a_block[1]) < self.file.option("block_count")

    def _refuse_any_other(self, names: Iterable[str]) -> None:
        unknown = [name for name in names if name not in self._placed]
        if unknown:
            raise self.file.fault(
                f"has {len(unknown)} tensors that {self.config['model_type']} has no place for, such as "
                f"{', '.join(unknown[:3])}; convert the model again with a current llama.cpp"
            )

    def _place(self, name: str) -> None:
        in_a_block = IN_A_BLOCK.fullmatch(name)
        if in_a_block is None:
            self._add_by_table(name, name, OUTSIDE_LAYERS, "")
        elif int(in_a_block[1]) < self.file.option("block_count"):
            self._place_in_layer(name, int(in_a_block[1]), in_a_block[2])

    def _place_in_layer(self, name: str, layer: int, short_name: str) -> None:
        stem = _stem_of(short_name)
        prefix = self._prefix_of(layer)
        if EXPERTS.fullmatch(short_name):
            self.experts.setdefault(layer, set()).add(name)
            self._placed.add(name)
        elif stem == "attn_qkv" and not self.file.has(f"blk.{layer}.ssm_"):
            self._add_fused_attention(name, layer)
        elif stem in HALVES and stem not in self._family.names:
            second_half, whole = HALVES[stem]
            tensors = name, name.replace(stem, second_half)
            self._add(prefix + whole + short_name.removeprefix(stem), tensors, self._restorer(stem))
        elif stem in IN_A_SEPARATE_DRAFT and self._family.separate_draft:
            self._add_by_table(name, short_name, IN_A_SEPARATE_DRAFT, "mtp.")
        else:
            self._add_by_table(name, short_name, IN_A_LAYER, prefix)

    def _prefix_of(self, layer: int) -> str:
        draft_layer = layer - self.config["num_hidden_layers"]
        if draft_layer >= 0 and self._family.separate_draft:
            return f"mtp.layers.{draft_layer}."
        return f"model.layers.{layer}."

    def _add_by_table(self, name: str, short_name: str, table: dict[str, str], prefix: str) -> None:
        table = table | dict(self._family.names)
        key = short_name if short_name in table else _stem_of(short_name)
        if key not in table:
            return
        self._placed.add(name)
        if table[key]:
            stem = _stem_of(short_name)
            original = prefix + table[key] + short_name.removeprefix(key)
            moves_columns = self._family.tiled_heads and stem == "ssm_out"
            self._add(original, (name,), self._restorer(stem), moves_columns)

    def _add_fused_attention(self, name: str, layer: int) -> None:
        """Place a tensor that holds Q, K and V.

        `--fuse-qkv` stacks the rows of Q, K and V, and their biases likewise.
        """
        head_size = self.file.tensor(f"blk.{layer}.attn_output.weight").shape[-1]
        head_size //= self.config["num_attention_heads"]
        key_heads = self.file.option("attention.head_count_kv") or self.config["num_attention_heads"]
        key_rows = head_size * (key_heads[layer] if isinstance(key_heads, list) else key_heads)
        rows = {
            "attn_q": slice(None, -2 * key_rows),
            "attn_k": slice(-2 * key_rows, -key_rows),
            "attn_v": slice(-key_rows, None),
        }
        ending = name.rpartition(".")[2]
        for stem, own_rows in rows.items():
            original = f"{self._prefix_of(layer)}{IN_A_LAYER[stem]}.{ending}"
            self._add(original, (name,), restoring.of_rows(own_rows, self._restorer(stem)))

    def _add(
        self, original: str, tensors: tuple[str, ...], restore: Restore, moves_columns: bool = False
    ) -> None:
        self.origins[original] = Origin(tensors, restore, moves_columns)
        self._placed.update(tensors)

    def _restorer(self, stem: str) -> Restore:
        return restoring.restorer(stem, self._family, self.config)


def _stem_of(short_name: str) -> str:
    return short_name.removesuffix(".weight").removesuffix(".bias")
