"""A Griffe extension that tells the API reference what cannot be read from the source alone."""

import ast
import importlib
import inspect
import pkgutil
from typing import Any

import griffe

from zoo.registry.options import read_options


class RunTime(griffe.Extension):
    def on_module_members(self, *, mod: griffe.Module, **_: Any) -> None:
        """A package that loads lazily makes its `__all__` from its stub."""
        if "lazy_loader" in mod.imports:
            mod.exports = list(importlib.import_module(mod.path).__all__)

    def on_function_instance(self, *, node: Any, func: griffe.Function, **_: Any) -> None:
        """Keep the quotes on jaxtyping's shapes, and list the options that `preset` adds."""
        annotations = {
            each.arg: each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg)
        }
        for parameter in func.parameters:
            parameter.annotation = _as_written(annotations[parameter.name], func)
        func.returns = _as_written(node.returns, func)

        if any("Unpack" in str(parameter.annotation) for parameter in func.parameters):
            function = pkgutil.resolve_name(func.path)
            if "__signature__" in vars(function):
                _spell_out(func, function)


def _as_written(annotation: ast.expr | None, func: griffe.Function) -> Any:
    """Griffe reads every string as a forward reference, even the shape in `Float[Array, "n"]`."""
    assert func.parent is not None
    is_reference = isinstance(annotation, ast.Constant)
    return griffe.safe_get_expression(annotation, func.parent, parse_strings=is_reference)


def _spell_out(func: griffe.Function, function: Any) -> None:
    written = {parameter.name: parameter for parameter in func.parameters}
    parameters = [
        written.get(name)
        or griffe.Parameter(
            name,
            annotation=inspect.formatannotation(parameter.annotation),
            kind=griffe.ParameterKind.keyword_only,
            default=None if parameter.default is parameter.empty else repr(parameter.default),
        )
        for name, parameter in inspect.signature(function).parameters.items()
    ]
    func.parameters = griffe.Parameters(*parameters)

    # A class documents its own options, so the added ones join that list.
    owner = func.parent if func.parent and func.name == "__init__" else func
    docstring = owner.docstring.value if owner.docstring else ""
    text, _, own = docstring.partition("\nArgs:\n")
    added = "".join(
        f"    {name}: {option.help}\n"
        for name, option in read_options(function, 0).items()
        if name not in written and f"    {name}:" not in own
    )
    owner.docstring = griffe.Docstring(
        f"{text}\n\nArgs:\n{added}{own}", parent=owner, parser="google"
    )
