"""Tries a small random model of every causal family of the installed transformers, and writes docs/families.md's table.

python tests/sweep_families.py [FAMILY...]     with names, it only prints their outcomes

It fails if one is misread: run, but with other results than transformers gives.
"""

import re
import sys
import tempfile
import traceback
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).with_name("support")))

import atb_py as atb
from atb_py.models.checkpoints.config import read_config

from tiny_models import assert_matches, loaded, logits_of, random_model, small_config

PAGE = Path(__file__).parents[1] / "docs/families.md"
MATCHES, MISREAD, UNTRIED = "Matches", "Misread", "Not tried, as the script cannot make a small one"
UNTRACEABLE = "Refused: its code cannot be traced"


def refusal(config):
    try:
        read_config(config.to_dict())
    except atb.AtbError as error:
        reason = str(error).partition("cannot be run: ")[2] or str(error)
        reason = re.sub(r" \(cache\.\w+\)", "", reason)
        return f"Refused: {reason}" if reason.startswith(("it ", "its ")) else UNTRACEABLE
    return None


def refusal_at_full_size(family):
    with suppress(Exception):  # some have no default config
        return refusal(transformers.AutoConfig.for_model(family))


def outcome(family):
    try:
        config = small_config(family)
        if (reason := refusal(config)) not in (None, UNTRACEABLE):
            return reason
        model = random_model(config)
        logits_of(model, [3, 4])
    except Exception:  # transformers itself cannot run it at these sizes
        return refusal_at_full_size(family) or UNTRIED
    if reason:
        return reason
    with tempfile.TemporaryDirectory() as folder:
        try:
            assert_matches(loaded(model, folder), model)
        except AssertionError:
            traceback.print_exc()
            return MISREAD
        except atb.AtbError:
            return "Refused once it is saved"
    return MATCHES


def table(outcomes):
    groups = defaultdict(list)
    for family, result in outcomes.items():
        groups[result].append(family)
    ordered = sorted(groups, key=lambda result: (result != MATCHES, -len(groups[result])))
    rows = (f"| {result} ({len(groups[result])}) | {', '.join(groups[result])} |" for result in ordered)
    return "\n".join([f"| With transformers {transformers.__version__} | `model_type` |", "|---|---|", *rows, ""])


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    outcomes = {}
    for family in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcomes[family] = outcome(family)
        print(f"{family}: {outcomes[family]}", flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().partition("| With transformers ")[0] + table(outcomes))
    sys.exit(MISREAD in outcomes.values())
