"""The keys under a file's architecture. Each is read, known to change nothing, or refused."""

from collections.abc import Mapping
from typing import Any

from ..file import GgufFile

Config = dict[str, Any]  # as transformers' config.json has it
NEEDED: Any = object()
# Above what any real model has.
MOST_SIZE = 1 << 20
MOST_POSITIONS = 1 << 30
LIMITS = {
    "block_count": 1 << 10,
    "expert_count": 1 << 10,
    "nextn_predict_layers": 1 << 6,
    "context_length": MOST_POSITIONS,
    "rope.scaling.original_context_length": MOST_POSITIONS,
    "attention.temperature_length": MOST_POSITIONS,
}
# Any value passes: the tensors' shapes say the same, or the key has no part in these families' inference.
HARMLESS = (
    "vocab_size",
    "feed_forward_length",
    "expert_feed_forward_length",
    "expert_shared_feed_forward_length",
    "attention.key_length",
    "attention.value_length",
    "attention.head_count_kv",
    "attention.layer_norm_epsilon",
    "rope.scaling.finetuned",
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
# Under this prefix a file says that its weights are rotated, and that the activations must be too.
ROTATED_WEIGHTS = "prism.hadamard."


class Keys:
    """A reader of a header's keys, which remembers those that were asked for.

    `other` is a config of the same model, for what the header lacks.
    """

    def __init__(self, file: GgufFile, other: Mapping[str, Any]) -> None:
        self.file = file
        self.asked: set[str] = set()
        self._other = other

    def get(self, key: str, default: Any = NEEDED, kind: Any = int | float) -> Any:
        """Return a key's value, which is checked for its type and its range."""
        self.asked.add(key)
        value = self.file.option(key)
        if value is None:
            if default is NEEDED:
                raise self.file.fault(f"has no {self.file.architecture}.{key}; convert the model again")
            return default
        if not isinstance(value, kind):
            raise self.refusal(key, "which is of another type than this family has")
        least = 1 if default is NEEDED else 0
        most = LIMITS.get(key, MOST_SIZE)
        if type(value) is int and not least <= value <= most:
            raise self.refusal(key, f"and the limit is {least} to {most:,}")
        return value

    def or_other(self, key: str, name: str, default: Any) -> Any:
        """Return a key's value, else the other config's for `name`, else the default."""
        return self.get(key, self._other.get(name, default))

    def expect(self, key: str, value: Any) -> None:
        """Refuse the file unless the key is absent, or has the one value that the config can stand for."""
        self.asked.add(key)
        if self.file.option(key, value) != value:
            raise self.refusal(key)

    def refusal(self, key: str, why: str = "which the plugin cannot honour") -> ValueError:
        said = f"{self.file.architecture}.{key} = {self.file.option(key)!r:.60}"
        return self.file.fault(f"has {said}, {why}; upgrade the plugin, or use the model's safetensors")

    def refuse_the_rest(self) -> None:
        """Refuse the file if it has a key that nobody asked for, and that is not known to be harmless."""
        prefix = f"{self.file.architecture}."
        present = {key.removeprefix(prefix) for key in self.file.values if key.startswith(prefix)}
        for key in sorted(present.difference(self.asked, HARMLESS)):
            if self.file.option(key) not in NEUTRAL.get(key, ()):
                raise self.refusal(key)
        for key in self.file.values:
            if key.startswith(ROTATED_WEIGHTS):
                raise self.file.fault(f"has {key}, so its weights are rotated; use another quantisation")
