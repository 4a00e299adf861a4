"""Adds to the API reference what Griffe's static analysis of the source cannot see."""

import inspect
from typing import Any

import griffe

import zoo


class RuntimeSignatures(griffe.Extension):
    """Documents `zoo.load` as a function, and the parameters that `zoo.utils.signatures` adds at import time."""

    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        """Update each public function and class of the package `pkg` from its imported object."""
        method = pkg["Classifier.from_pretrained"]
        parameters = griffe.Parameters(*list(method.parameters)[1:])
        returns = griffe.ExprName("Classifier", method.parent.module)
        function = griffe.Function("load", parameters=parameters, returns=returns, docstring=method.docstring)
        method.module.set_member("load", function)

        for name in zoo.__all__:
            documented, imported = pkg[name].final_target, getattr(zoo, name)
            documented.docstring.value = inspect.getdoc(imported)
            function = documented.members.get("__init__", documented)
            if function.is_function:
                _expand_keyword_parameters(function, inspect.signature(imported))


def _expand_keyword_parameters(function: griffe.Function, signature: inspect.Signature) -> None:
    """Replace the `**kwargs` of `function` with the parameters that only `signature` has, if there are any."""
    added = [
        griffe.Parameter(
            name,
            annotation=inspect.formatannotation(parameter.annotation),
            kind=griffe.ParameterKind.keyword_only,
            default=repr(parameter.default),
        )
        for name, parameter in signature.parameters.items()
        if name not in function.parameters
    ]
    if added:
        kept = [parameter for parameter in function.parameters if parameter.kind != griffe.ParameterKind.var_keyword]
        function.parameters = griffe.Parameters(*kept, *added)
