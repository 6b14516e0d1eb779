"""Hints that need pydantic: models, dataclasses, enums, dates, constraints and the like."""

from collections import Counter
from typing import Annotated, Any, NotRequired, TypedDict

from pydantic import PydanticUserError, TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema

from treadle.tools._conform import Misfit, Schema
from treadle.tools._hints import REQUIRED, Field, has_pydantic_default
from treadle.tools._outcome import describe_failure
from treadle.tools._schema import Finish
from treadle.wire._schemas import map_subschemas

_MAX_REPEATED_CHARS = 1000


class _Untitled(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def sort(self, value: Schema, parent_key: str | None = None) -> Schema:
        return value


def describe(fields: list[Field], extras: Any | None) -> tuple[Schema, Finish]:
    """The schema of these parameters, and what builds their values. Raises `TypeError` if it has none."""
    try:
        adapter = _adapter(fields, extras)
        schema = _inlined(adapter.json_schema(schema_generator=_Untitled))
    except (PydanticUserError, NameError) as error:
        if len(fields) + (extras is not None) > 1:
            for field in fields:  # pydantic doesn't say which one it was
                describe([field], None)
        name, hint = (fields[0].name, fields[0].hint) if extras is None else ("**kwargs", extras)
        if getattr(error, "code", None) in ("class-not-fully-defined", "undefined-annotation"):
            raise TypeError(
                f"the hint of {name!r}, {hint!r}, holds a name that can't be resolved. Define or import each "
                "of its types at the top level of its module, and outside `if TYPE_CHECKING`"
            ) from None
        reason = str(error).splitlines()[0].partition(". ")[0]  # the rest is advice on pydantic's settings
        raise TypeError(
            f"the hint of {name!r}, {hint!r}, has no JSON Schema ({reason}). Use a "
            "type that a model can write, or hide the parameter by binding it with functools.partial"
        ) from None

    def finish(arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            # Never strict: that was seen to already, and a strict model would refuse a date in a string.
            built: dict[str, Any] = adapter.validate_python(arguments, strict=False)
        except ValidationError as error:
            raise Misfit(
                (each["loc"], f"is invalid: {_reason(each)}") for each in error.errors(include_url=False)
            ) from None
        except KeyboardInterrupt:
            raise
        except BaseException as error:  # a user's validator may bail out in any way
            raise Misfit([(_culprit(adapter, arguments), f"is invalid: {describe_failure(error)}")]) from None
        return built

    return schema, finish


def _reason(problem: Any) -> str:
    cause = problem.get("ctx", {}).get("error")
    return describe_failure(cause) if isinstance(cause, BaseException) else str(problem["msg"])


def _culprit(adapter: TypeAdapter[Any], arguments: dict[str, Any]) -> tuple[str, ...]:
    for name, value in arguments.items():
        try:
            adapter.validate_python({name: value}, strict=False)
        except ValidationError:
            continue
        except BaseException:
            return (name,)
    return ()


def _adapter(fields: list[Field], extras: Any | None) -> TypeAdapter[Any]:
    hints: dict[str, Any] = {}
    for field in fields:
        if has_pydantic_default(field):
            hints[field.name] = Annotated[field.hint, field.default]
        else:
            hints[field.name] = field.hint if field.default is REQUIRED else NotRequired[field.hint]
    options = {"closed": True} if extras is None else {"extra_items": extras}
    arguments = TypedDict("Arguments", hints, **options)  # type: ignore[misc]
    return TypeAdapter(arguments)


def _inlined(root: Schema) -> Schema:
    """Put definitions in place, which models read better, unless recursive or large and repeated."""
    definitions = root.pop("$defs", {})
    uses: Counter[str] = Counter()
    kept: dict[str, Schema] = {}
    inlined: dict[str, Schema | None] = {}

    def count(schema: Schema) -> Schema:
        uses[schema.get("$ref", "")] += 1
        return map_subschemas(schema, count)

    def visit(schema: Schema) -> Schema:
        schema = map_subschemas(schema, visit)
        schema.pop("title", None)
        schema.pop("discriminator", None)  # its mapping points at definitions, and vendors refuse it
        name = schema.get("$ref", "").removeprefix("#/$defs/")
        if name not in definitions:
            return schema
        if name not in inlined:
            inlined[name] = None
            body = inlined[name] = visit(definitions[name])
            if name in kept or (uses[schema["$ref"]] > 1 and len(repr(body)) > _MAX_REPEATED_CHARS):
                kept[name] = body
        if (known := inlined[name]) is None or name in kept:
            kept.setdefault(name, {})  # met inside itself: filled in when that visit ends
            return schema
        return known | {key: value for key, value in schema.items() if key != "$ref"}

    count({**root, "$defs": definitions})
    root = visit(root)
    return {**root, "$defs": kept} if kept else root
