"""``python tests/support/report_schema.py`` rewrites the JSON Schema from the dataclasses."""

import ast
import inspect
import itertools
import json
import typing
from enum import Enum
from pathlib import Path
from types import NoneType

from distcompat.doctor.loading import fields_of
from distcompat.doctor.report import forms
from distcompat.environment.saved_report import SCHEMA

FILE = Path(__file__).parents[2] / "distcompat" / "report.schema.json"
TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}


def of_a_type(kind, classes):
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is typing.Any:
        return {}
    if kind in TYPES:
        return {"type": TYPES[kind]}
    if origin is typing.Annotated:
        return {"type": TYPES[inner[0]], "minimum": inner[1].least}
    if origin is list:
        return {"type": "array", "items": of_a_type(inner[0], classes)}
    if origin is dict:
        return {"type": "object", "additionalProperties": of_a_type(inner[1], classes)}
    if origin:
        return {"anyOf": [of_a_type(one, classes) for one in inner]}
    if issubclass(kind, Enum):
        return {"enum": [member.value for member in kind]}
    classes[kind.__name__] = of_a_class(kind, classes)
    return {"$ref": f"#/$defs/{kind.__name__}"}


def of_a_class(kind, classes):
    fields = fields_of(kind)
    found = {"type": "object", "required": [name for name, _, required in fields if required]}
    found["properties"] = {name: of_a_type(hint, classes) for name, hint, _ in fields}
    (source,) = ast.parse(inspect.getsource(kind)).body
    for one, following in itertools.pairwise(source.body):
        if isinstance(one, ast.AnnAssign) and isinstance(following, ast.Expr):
            found["properties"][one.target.id]["description"] = following.value.value
    text = ast.get_docstring(source)
    return {"description": text, **found} if text else found


def schema():
    classes = {}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A saved report of distcompat",
        "description": "A later release may add keys without changing the schema's number.",
        "properties": {"schema": {"const": SCHEMA}},
        "oneOf": [of_a_type(form, classes) for form in (forms.OfTheDoctor, forms.OfAJob)],
        "$defs": classes,
    }


def check(report):
    """Raise unless the report fits the published schema, and has no key that this leaves out."""
    import jsonschema

    published = json.loads(FILE.read_text())
    for one in published["$defs"].values():
        one["additionalProperties"] = False
    jsonschema.validate(report, published)


if __name__ == "__main__":
    FILE.write_text(json.dumps(schema(), indent=1) + "\n")
