"""Telling one function from another, also on another version of Python."""

import ast
import dis
import hashlib
import linecache
import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from pacgibbs.intake.usercode import nested_code

_UNREAD = ("annotation", "returns", "ctx", "kind", "type_comment", "decorator_list", "type_params")


def code_digests(codes: Sequence[CodeType]) -> dict[str, Any]:
    """The syntax is the same on every Python, but needs the source. The bytecode needs none."""
    trees = [_syntax(code) for code in codes]
    return {
        "python": "{}.{}".format(*sys.version_info),
        "syntax": None if None in trees else _digest(trees),
        "bytecode": _digest([_bytecode(code) for code in codes]),
        "constants": _digest([_constants_and_names(code) for code in codes]),
    }


def same_code(stored: dict[str, Any], found: dict[str, Any]) -> bool | None:
    """None if only the constants and names could be compared, and those agree."""
    same_python = stored["python"] == found["python"]
    if same_python and stored["bytecode"] == found["bytecode"]:
        return True
    if stored["syntax"] and found["syntax"]:
        return bool(stored["syntax"] == found["syntax"])
    if same_python or stored["constants"] != found["constants"]:
        return False
    return None


def _digest(parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _bytecode(code: CodeType) -> Any:
    return [
        (each.co_code, each.co_names, list(_flat(each.co_consts))) for each in nested_code(code)
    ]


def _constants_and_names(code: CodeType) -> list[str]:
    found: set[Any] = set()
    for each in nested_code(code):
        steps = dis.get_instructions(each)
        inline = [step.argval for step in steps if step.opname in ("LOAD_SMALL_INT", "COMPARE_OP")]
        for value in _flat((*each.co_consts, *each.co_names, *inline)):
            if isinstance(value, str):
                found.add(" ".join(value.split()))  # newer versions trim a docstring
            elif type(value) in (int, float):
                found.add(abs(value))  # and may keep 1 beside −1
    return sorted(map(repr, found))


def _flat(constants: Any) -> Iterator[Any]:
    for each in constants:
        if isinstance(each, slice):
            yield from (each.start, each.stop, each.step)
        elif isinstance(each, frozenset):
            yield from _flat(sorted(each, key=repr))
        elif isinstance(each, tuple):
            yield from _flat(each)
        elif not isinstance(each, CodeType):
            yield each


def _syntax(code: CodeType) -> Any:
    """None if there is no source, or if it was edited after this code was made from it."""
    linecache.checkcache(code.co_filename)
    try:
        nodes, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    except (SyntaxError, ValueError):
        return None
    own = _constants_and_names(code)
    on_its_line = (each for each in compiled if each.co_firstlineno == code.co_firstlineno)
    if not any(_constants_and_names(each) == own for each in on_its_line):
        return None
    matches = [node for node in nodes if _is_source_of(node, code)]
    if not matches:
        return None
    node = matches[-1]  # the innermost
    has_docstring = isinstance(node, ast.FunctionDef) and ast.get_docstring(node) is not None
    return _plain([node.args, node.body[1:] if has_docstring else node.body])


@lru_cache(maxsize=8)
def _parsed(source: str) -> tuple[list[Any], list[CodeType]]:
    tree = ast.parse(source)
    nodes = [each for each in ast.walk(tree) if isinstance(each, ast.FunctionDef | ast.Lambda)]
    return nodes, list(nested_code(compile(tree, "", "exec", dont_inherit=True)))


def _is_source_of(node: Any, code: CodeType) -> bool:
    if isinstance(node, ast.FunctionDef):
        first_line = min([node.lineno, *(each.lineno for each in node.decorator_list)])
        return (node.name, first_line) == (code.co_name, code.co_firstlineno)
    if ("<lambda>", node.lineno) != (code.co_name, code.co_firstlineno):
        return False
    # Several lambdas may share a line.
    body = node.body
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    loads = [step.positions for step in dis.get_instructions(code) if "LOAD" in step.opname]
    places = [(each.lineno, each.col_offset) for each in loads if each and each.end_col_offset]
    return all(start <= place < end for place in places)


def _plain(node: Any) -> Any:
    """Without the empty fields, which each version of Python adds to."""
    if isinstance(node, list):
        return [_plain(each) for each in node]
    if not isinstance(node, ast.AST):
        return node
    fields = [
        (name, _plain(value))
        for name, value in sorted(ast.iter_fields(node))
        if name not in _UNREAD and value not in (None, [])
    ]
    return type(node).__name__, fields
