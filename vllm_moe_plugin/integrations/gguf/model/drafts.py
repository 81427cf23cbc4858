"""Find the MTP layers that draft for a model: in its own file, or in one beside it."""

from ..file import GgufFile
from ..file.choice import DRAFT
from .families import config_of, family_of

SAME_IN_A_DRAFT = ("model_type", "num_hidden_layers", "hidden_size", "vocab_size")


def draft_layer_count(file: GgufFile) -> int:
    return file.option("nextn_predict_layers", 0) if file.has(".nextn.eh_proj.weight") else 0


def _difference(draft: GgufFile, target: GgufFile) -> str:
    """Return why one file cannot draft for the other, or nothing."""
    if draft.architecture != target.architecture:
        return f"its architecture is {draft.architecture}, and the model's is {target.architecture}"
    draft_config = config_of(draft)
    target_config = config_of(target)
    for name in SAME_IN_A_DRAFT:
        if draft_config[name] != target_config[name]:
            return f"its {name} is {draft_config[name]}, and the model's is {target_config[name]}"
    return "" if draft_layer_count(draft) else "it has no MTP layers"


def draft_of(target: GgufFile, named: GgufFile | None = None) -> GgufFile:
    """Return the file with the target's MTP layers. `named` is the user's choice."""
    if not family_of(target).draft_layers:
        raise target.fault(f"is {target.architecture}, whose drafts do not load; drop --speculative-config")
    if named is not None:
        if difference := _difference(named, target):
            raise named.fault(f"cannot draft for {target.path.name}: {difference}; pass its own mtp- file")
        return named
    if draft_layer_count(target):
        return target
    for draft in map(target.neighbour, target.neighbours(DRAFT)):
        if not _difference(draft, target):
            return draft
    raise target.fault(
        "has no MTP layers, and no mtp- file of its model lies beside it; "
        'name one as "model" in --speculative-config, or drop that flag'
    )
