"""Every pair of features, and which of them must be refused."""

import itertools
from typing import NamedTuple

FORMATS = ("bf16", "FP8", "AWQ", "GPTQ", "CT W4A16", "CT W8A8", "CT MXFP4", "CT NVFP4 weight-only", "GGUF")
RELOADS = ("direct reload", "layerwise reload", "planned update", "kernel-format update")
FEATURES = ("TP", "EP", "DP", "EPLB", "LoRA", "MTP", "sleep", "offloading", "rules", *RELOADS)
# vllm-gaudi dispatches by itself, and has no EPLB, LoRA for experts or updates; it loads no other format.
ON_GAUDI = ("bf16", "FP8", "AWQ", "GPTQ", "CT W4A16"), ("TP", "EP", "MTP", "sleep", "offloading", "rules")

# The rows of the plugin's table of features that these cases turn on.
IN_THE_TABLE = {"DP": "DP", "LoRA": "LoRA", "EPLB": "EPLB", "split sequences": "TP"}


class Case(NamedTuple):
    platform: str
    format: str
    features: tuple[str, ...]

    def __str__(self):
        return " + ".join([self.platform, self.format, *self.features])

    def has(self, *features):
        return any(each in self.features for each in features)

    @property
    def tp_size(self):
        # Expert parallelism needs two ranks of one kind or the other.
        return 2 if self.has("TP") or (self.has("EP", "EPLB") and not self.has("DP")) else 1

    @property
    def dp_size(self):
        return 2 if self.has("DP") else 1

    @property
    def splits_width(self):
        return self.tp_size * self.dp_size > 1 and not self.has("EP", "EPLB")

    @property
    def update(self):
        return next((each for each in self.features if each in RELOADS), None)

    @property
    def refusal(self):
        """What the error must say, if start-up must be refused."""
        if self.format == "GGUF" and self.has("EPLB"):
            return "EPLB"
        if self.has("EPLB") and self.has("LoRA"):
            return "EPLB is not supported with LoRA"
        if self.has("offloading"):
            if self.platform == "Gaudi":
                return "cannot read host memory"
            for feature, said in (("DP", "dp_size is 2"), ("LoRA", "LoRA is on"), ("EPLB", "EPLB is on")):
                if self.has(feature):
                    return said
        if self.has("TP") and self.splits_width:
            return SPLIT_BLOCKS.get(self.format)
        return None

    @property
    def update_refusal(self):
        """What the error must say, if the server starts and its update must be refused."""
        if self.update == "planned update":
            if self.format == "GGUF":
                return "is from a GGUF file, and takes no update"
            if self.has("EPLB"):
                return "EPLB is not supported"
            if self.has("LoRA"):
                return "requires direct reload"
        return None


# The formats in which a rank cannot hold a part of a block.
SPLIT_BLOCKS = {
    "GGUF": "splits Q8_0's blocks of 32",
    "AWQ": "leave groups of 16",
    "GPTQ": "leave groups of 16",
    "CT W4A16": "divisible",
}


def cases_on(platform, formats, features, bases):
    """Each format with each feature, and each two features on each of the `bases`."""
    found = [Case(platform, format, (feature,)) for format in formats for feature in features]
    for pair in itertools.combinations(features, 2):
        if not set(pair) <= set(RELOADS):  # a server has one way to reload
            found += [Case(platform, format, pair) for format in bases]
    return found


# vLLM keeps a kernel beside ours for the first base, and the plugin owns the second.
CASES = [
    *cases_on("ROCm", FORMATS, FEATURES, bases=("FP8", "CT MXFP4")),
    *cases_on("Gaudi", *ON_GAUDI, bases=("bf16",)),
]
