"""Prepares the library's source for mkdocstrings. Its docstrings are plain text, as `help` shows them."""

import re

import griffe


class PlainDocstrings(griffe.Extension):
    def on_module_instance(self, *, mod, **_):
        if mod.path == "atb_py":  # kernels/ has no __init__.py, and would be passed over
            mod.set_member("kernels", griffe.Module("kernels", filepath=[mod.filepath.with_name("kernels")]))

    def on_module_members(self, *, mod, **_):
        if mod.path == "atb_py":  # its __all__ is computed, which cannot be read from the source
            mod.exports = None

    def on_object(self, *, obj, **_):
        if obj.docstring:
            obj.docstring.value = _markdown(obj.docstring.value)


def _markdown(docstring):
    prose, prompt, example = docstring.partition(">>> ")
    # Outside code spans, shapes such as [T, H*D] would be taken for links and emphasis.
    prose = re.sub(r"(`[^`]*`)|([*\[\]])", lambda found: found[1] or "\\" + found[2], prose)
    return f"{prose}```pycon\n{prompt}{example}\n```" if example else prose
