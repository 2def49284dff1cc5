"""Tries a small random model of every causal family of the installed transformers, and writes docs/families.md's table.

python tests/sweep_families.py [FAMILY...]     with names, it only prints their outcomes

It fails if one is misread: run, but with other results than transformers gives.
"""

import re
import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).with_name("support")))

import atb_py as atb
from atb_py.models.checkpoints.config import read_config

from tiny_models import assert_matches, loaded, random_model, small_config

PAGE = Path(__file__).parents[1] / "docs/families.md"
MATCHES, MISREAD, UNTRIED = "Matches", "Misread", "Not tried, as the script cannot make a small one"


def refusal(config):
    try:
        read_config(config.to_dict())
    except atb.AtbError as error:
        reason = str(error).partition("cannot be run: ")[2] or str(error)
        reason = re.sub(r" \(cache\.\w+\)", "", reason)
        return f"Refused: {reason if reason.startswith(('it ', 'its ')) else 'its code cannot be traced'}"
    return None


def outcome(family):
    try:
        config = small_config(family)
    except Exception:
        return refusal(transformers.AutoConfig.for_model(family)) or UNTRIED
    if reason := refusal(config):
        return reason
    with tempfile.TemporaryDirectory() as folder:
        model = random_model(config)
        try:
            assert_matches(loaded(model, folder), model)
        except AssertionError:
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
