"""Generates docs/api.md from the docstrings. Run `python -m docs.generate_api`."""

import importlib
import inspect
import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
OUTPUT_PATH = ROOT / "docs/api.md"
PUBLIC_MODULES = ("fastowl", "fastowl.ops", "fastowl.nn")
# Classes that users receive from the public names, or inherit from, but do not import.
SUPPORTING_CLASSES = (
    "fastowl.learners.base.Learner",
    "fastowl.learners.outputs.Prediction",
    "fastowl.learners.outputs.Discovery",
    "fastowl.learners.outputs.LabelErrors",
    "fastowl.stats.metrics.Scores",
)
# Members that only other fastowl modules call. Documenting one would commit later releases to it.
INTERNAL_MEMBERS = {
    "Backbone": "transform weights trunk last_block activation_shape compute_activations spec "
    "execution_context encode_activations project_features validate_fused run match_digest",
    "Discovery": "from_prediction",
    "EmbeddingCache": "get_or_compute put_embeddings get_or_compute_weights",
    "Learner": "loaded_backbone from_record match_labels",
    "Owl": "embed_images",
    "Prediction": "select_typical_indices",
    "Schedule": "get_batch_size",
    "ViewStore": "open_views open_center_crops count_missing_views has_capacity",
}
HEADER = """\
# API reference

`python -m docs.generate_api` generates this page from the docstrings. The methods that a class
inherits are listed under its base class.
"""
MAX_SIGNATURE_WIDTH = 100
SECTION_TITLES = {"parameters": "Argument", "attributes": "Attribute"}


def collect_public_objects() -> dict[str, dict[str, griffe.Object]]:
    """Return the public classes and functions, by section title and then by name."""
    package = griffe.load("fastowl", search_paths=[ROOT], docstring_parser="google")
    sections: dict[str, dict[str, griffe.Object]] = {}
    for module in map(importlib.import_module, PUBLIC_MODULES):
        values = {name: getattr(module, name) for name in sorted(module.__all__)}
        sections[f"`{module.__name__}`"] = {
            name: package.modules_collection[f"{value.__module__}.{value.__qualname__}"]
            for name, value in values.items()
            if inspect.isclass(value) or inspect.isfunction(value)
        }
    exported_paths = {x.path for objects in sections.values() for x in objects.values()}
    supporting_classes = [
        package.modules_collection[x] for x in SUPPORTING_CLASSES if x not in exported_paths
    ]
    sections["Base and result classes"] = {x.name: x for x in supporting_classes}
    return sections


def format_signature(name: str, parameters: griffe.Parameters) -> str:
    """Format a call with its defaults, on one line or with one parameter per line."""
    parts = []
    for parameter in parameters:
        if parameter.name in ("self", "cls"):
            continue
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(parameter.kind.value, "")
        if parameter.kind.value == "keyword-only" and not any(x.startswith("*") for x in parts):
            parts.append("*")
        default = "" if stars or parameter.default is None else f"={parameter.default}"
        parts.append(f"{stars}{parameter.name}{default}")
    signature = f"{name}({', '.join(parts)})"
    if len(signature) > MAX_SIGNATURE_WIDTH:
        signature = "\n    ".join([f"{name}(", *(f"{x}," for x in parts)]) + "\n)"
    return f"```text\n{signature}\n```"


def format_docstring(docstring: griffe.Docstring | None) -> Iterator[str]:
    """Yield one Markdown block per section of a Google-style docstring."""
    if docstring is None:
        return
    options = {"warnings": False, "returns_multiple_items": False, "returns_named_value": False}
    for section in docstring.parse("google", **options):
        kind = section.kind.value
        if kind == "text":
            yield section.value
        elif kind in ("returns", "yields"):
            yield f"{kind.capitalize()}: {_join_lines(section.value[0].description)}"
        elif kind == "raises":
            errors = (f"`{x.annotation}`: {_join_lines(x.description)}" for x in section.value)
            yield "\n".join(f"- Raises {error}" for error in errors)
        elif kind in SECTION_TITLES:
            rows = [f"| {SECTION_TITLES[kind]} | Description |", "|---|---|"]
            for item in section.value:
                description = _join_lines(item.description).replace("|", r"\|")
                rows.append(f"| `{item.name}` | {description} |")
            yield "\n".join(rows)
        else:
            raise ValueError(f"{docstring.parent.path} has an unsupported {kind!r} section")


def format_object(name: str, obj: griffe.Object, documented_paths: set[str]) -> Iterator[str]:
    """Yield the Markdown blocks of a function, or of a class and its documented members."""
    yield f"### `{name}`"
    if not obj.is_class or obj.parameters:
        yield format_signature(name, obj.parameters)
    yield from format_docstring(obj.docstring)
    if not obj.is_class:
        return
    base_names = [x.name for x in obj.mro() if x.path in documented_paths]
    if base_names:
        yield f"Inherits from [`{base_names[0]}`](#{base_names[0].lower()})."
    members = {k: x for k, x in obj.members.items() if x.is_public and not x.is_special}
    internal_names = INTERNAL_MEMBERS.get(name, "").split()
    documented = {k: x for k, x in members.items() if x.docstring and k not in internal_names}
    if properties := {k: x for k, x in documented.items() if x.is_attribute}:
        rows = [f"| `{k}` | {_join_lines(x.docstring.value)} |" for k, x in properties.items()]
        yield "\n".join(["| Property | Description |", "|---|---|", *rows])
    for member_name, member in documented.items():
        if member.is_function:
            yield f"#### `{name}.{member_name}`"
            yield format_signature(member_name, member.parameters)
            yield from format_docstring(member.docstring)


def render_page() -> str:
    """Return the text of docs/api.md."""
    sections = collect_public_objects()
    documented_paths = {x.path for objects in sections.values() for x in objects.values()}
    index = ["| Section | Names |", "|---|---|"]
    blocks = []
    for title, objects in sections.items():
        index.append(f"| {title} | {', '.join(f'[`{x}`](#{x.lower()})' for x in objects)} |")
        blocks.append(f"## {title}")
        for name, obj in objects.items():
            blocks += format_object(name, obj, documented_paths)
    page = "\n\n".join([HEADER.strip(), "\n".join(index), *blocks]) + "\n"
    return re.sub(r"\bdocs/([\w-]+\.md)", r"[\1](\1)", page)


def _join_lines(text: str) -> str:
    return " ".join(text.split())


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page(), "utf-8")
