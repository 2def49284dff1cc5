"""`atb.accelerate` and `atb.restore`. No library is imported unless the model is one of its own."""

import importlib
from types import ModuleType
from typing import TypeVar

import torch

from atb_py.errors import AtbError

_Model = TypeVar("_Model", bound=torch.nn.Module)

_INTEGRATIONS = {
    "transformers": "transformers.models",
    "sentence_transformers": "sentence_transformers",
    "diffusers": "diffusers.blocks",
}


def accelerate(model: _Model) -> _Model:
    """Makes a model of transformers, sentence-transformers or diffusers run on atb-py, in place, and gives it back.

    Only this instance changes, and its parameters stay as they are. Later changes to them are followed. Call it again
    after editing a few values of a weight through `.data`, which torch gives no way to notice.

    >>> model = atb.accelerate(transformers.AutoModelForCausalLM.from_pretrained(name))  # needs a model
    >>> tokens = model.generate(tensor([[504, 3575, 282]]), max_new_tokens=8)
    """
    _integration("accelerate", model).accelerate(model)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `accelerate`, frees what it held, and gives the model back.

    >>> model = atb.restore(atb.accelerate(model))  # needs a model
    """
    _integration("restore", model).restore(model)
    return model


def _integration(action: str, model: object) -> ModuleType:
    libraries = [base.__module__.partition(".")[0] for base in type(model).__mro__]
    name = next((_INTEGRATIONS[library] for library in libraries if library in _INTEGRATIONS), None)
    if not name or not isinstance(model, torch.nn.Module):
        raise AtbError(
            f"{action}: expected a model of transformers or diffusers (of a pipeline, its .model or .transformer), "
            f"or a SentenceTransformer, got {type(model).__name__}"
        )
    return importlib.import_module(f"{__package__}.{name}")
