"""Whether a model will see images, and what its tower will take."""

import json
import logging
import re
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from headrace_workers.checkpoint.interface import Checkpoint
from headrace_workers.checkpoint.inventory import Naming
from headrace_workers.checkpoint.store import TensorStore
from headrace_workers.engine.interface import EngineOptions
from headrace_workers.errors import StartupError, describe_failure
from headrace_workers.images.interface import NoImages
from headrace_workers.model.linear import Weights
from headrace_workers.model.survey import Survey

if TYPE_CHECKING:
    from headrace_workers.images.processors import Processor
    from headrace_workers.model.towers import Tower

log = logging.getLogger(__name__)

_TENSORS = r"(.*\.)?(visual|vision_tower|embed_vision|multi_modal_projector)\."
TOWER_NAMING = Naming(
    skipped=(f"^(?!{_TENSORS})",),
    aliases={"model.": ("model.language_model.",), "tower.": ("tower.vision_model.",)},
)


@dataclass(frozen=True)
class TowerPlan:
    processor: "Processor"
    build: Callable[[Weights], "Tower"]
    values: int  # of its weights
    scratch_values: int  # for the largest image

    def __str__(self) -> str:
        tokens = self.processor.max_tokens
        return f"up to {tokens:,} tokens each, by a tower of {self.values:,} weights"


def plan_tower(
    checkpoint: Checkpoint, headers: TensorStore | None, options: EngineOptions
) -> TowerPlan | NoImages:
    """A tower that cannot be used does not keep its model from serving text."""
    if not checkpoint.config.section("vision_config").values:
        return NoImages()
    if options.language_model_only:
        return NoImages("its worker was started with --language-model-only")
    if not (headers and any(map(re.compile(_TENSORS).match, headers.tensors))):
        return NoImages("its checkpoint lacks the vision tower's tensors")
    try:
        return _plan(checkpoint, headers, json.loads(options.processor_settings))
    except Exception as error:  # transformers raises many kinds
        log.warning("The vision tower cannot be used. %s", describe_failure(error))
        return NoImages("its vision tower cannot be used, as its worker's log explains")


def _plan(
    checkpoint: Checkpoint, headers: TensorStore, adjusted: dict[str, Any]
) -> TowerPlan | NoImages:
    from headrace_workers.images.processors import PROCESSORS

    family, stored = checkpoint.config.text("model_type"), checkpoint.image_processor.values
    if family not in PROCESSORS:
        return NoImages(f"Headrace runs the vision towers only of {', '.join(PROCESSORS)}")
    if not stored:
        return NoImages("its checkpoint has no preprocessor_config.json or processor_config.json")

    import transformers  # which takes seconds

    from headrace_workers.model.towers import ENCODERS, Tower

    config = transformers.CONFIG_MAPPING[family].from_dict(deepcopy(dict(checkpoint.config.values)))
    processor_kind = PROCESSORS[family]
    encoder_kind = ENCODERS[processor_kind]
    if others := sorted(adjusted.keys() - set(processor_kind.adjustable)):
        log.warning("In --mm-processor-kwargs, these have no effect: %s.", ", ".join(others))
    adjusted = {key: value for key, value in adjusted.items() if key not in others}
    processor = processor_kind(config, stored, adjusted, partial(_spelling, checkpoint))

    build = partial(Tower, encoder_kind, config, processor)
    survey = Survey(checkpoint, headers, TOWER_NAMING, None)
    build(survey)
    survey.refuse_faults()

    # Rotations and norms are done in float32, which makes a patch's row many times its width.
    vision = config.vision_config
    patches = processor.max_tokens * (processor.cell_side // vision.patch_size) ** 2
    row_values = 16 * vision.hidden_size + 3 * vision.intermediate_size
    row_values += 2 * patches * encoder_kind.makes_mask
    return TowerPlan(processor, build, survey.dense_values, patches * row_values)


def _spelling(checkpoint: Checkpoint, token: int) -> str:
    tokenizer = checkpoint.tokenizer
    for added in tokenizer.description.get("added_tokens") or ():
        if added["id"] == token:
            return str(added["content"])
    raise StartupError(
        f"config.json uses the token {token} for images, but {tokenizer.origin} has no such added "
        "token. Copy both files from the original model."
    )
