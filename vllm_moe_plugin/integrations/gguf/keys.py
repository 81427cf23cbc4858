"""The keys under a file's architecture. Each is read, known to change nothing, or refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from .file import GgufFile

Config = dict[str, Any]
NEEDED: Any = object()
# Above what any real model has.
LIMITS = {"block_count": 1 << 10, "expert_count": 1 << 10, "nextn_predict_layers": 1 << 6}
MOST_TOKENS, MOST_SIZE = 1 << 30, 1 << 20
# The tensors' shapes say the same, or the key concerns only training.
HARMLESS = (
    *("vocab_size", "expert_feed_forward_length", "expert_shared_feed_forward_length"),
    *("attention.key_length", "attention.value_length", "attention.head_count_kv"),
    *("attention.layer_norm_epsilon", "rope.scaling.finetuned"),
)
# Converters write these for any family. Where a family does not read one, only these values change nothing.
NEUTRAL = {
    "attention.causal": (True,),
    "expert_gating_func": (0, 1),
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_shared_count": (0,),
    "expert_weights_scale": (0, 1),
    "leading_dense_block_count": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1, -1),
    "rope.scaling.yarn_log_multiplier": (0,),
}


class Key(NamedTuple):
    """Where the header lacks one that has a default, another config may give its value."""

    name: str
    default: Any = NEEDED


class Keys:
    def __init__(self, file: GgufFile, other: Mapping[str, Any]) -> None:
        self.file, self.other, prefix = file, other, f"{file.architecture}."
        self._unread = {key.removeprefix(prefix) for key in file.values if key.startswith(prefix)}

    def __call__(self, key: str, default: Any = NEEDED, kind: Any = int | float) -> Any:
        self._unread.discard(key)
        if (value := self.file.option(key)) is None:
            if default is NEEDED:
                raise self.file.fault(f"has no {self.file.architecture}.{key}; convert the model again")
            return default
        most = LIMITS.get(key, MOST_TOKENS if "context" in key or "temperature" in key else MOST_SIZE)
        least = 1 if default is NEEDED else 0
        if not isinstance(value, kind):
            raise self.refusal(key, "which is of another type than this family has")
        if type(value) is int and not least <= value <= most:
            raise self.refusal(key, f"and the limit is {least} to {most:,}")
        return value

    def filled(self, entries: Config) -> Config:
        """Each entry is a Key, a function of these keys, or the value itself."""

        def value(name: str, entry: Any) -> Any:
            if isinstance(entry, Key):
                return self(
                    entry.name,
                    entry.default if entry.default is NEEDED else self.other.get(name, entry.default),
                )
            return entry(self) if callable(entry) else entry

        return {name: value(name, entry) for name, entry in entries.items()}

    def refusal(self, key: str, why: str) -> ValueError:
        said = f"{self.file.architecture}.{key} = {self.file.option(key)!r:.60}"
        return self.file.fault(f"has {said}, {why}; upgrade the plugin, or use the model's safetensors")

    def refuse_the_unread(self, implied: Mapping[str, Any]) -> None:
        """`implied` has what the config already says of some."""
        for key in sorted(self._unread.difference(HARMLESS)):
            if self.file.option(key) not in ((implied[key],) if key in implied else NEUTRAL.get(key, ())):
                raise self.refusal(key, "which the plugin cannot honour")
