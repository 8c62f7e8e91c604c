"""Reads a row's tests, in the forms of HumanEval, MBPP, APPS, TACO and verl. It runs none."""

import ast
import builtins
import re
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from megatron_rl.errors import InputError
from megatron_rl.rewards.code.answers import last_code_block
from megatron_rl.rewards.code.harness.asserts import HELPERS
from megatron_rl.rows.columns import Columns, read_nested
from megatron_rl.util.text import excerpt

# A column `solution` holds code here, and is no label.
TEST_KEYS = (
    *("reward_model", "input_output", "test", "test_list", "tests", "test_cases"),
    *("label", "answer", "ground_truth"),
)
_PROVIDED = {*vars(builtins), *HELPERS}
_MODULES = {*sys.stdlib_module_names, "numpy", "np"}
_SETUP_KEYS = ("test_imports", "test_setup_code")
_NO_PYTHON = (SyntaxError, ValueError, RecursionError, MemoryError)
_TAKES = '--rm-type code takes asserts, a list of them, or {"inputs": […], "outputs": […]} as tests'


@dataclass(frozen=True)
class Pairs:
    """With a `function`, each input is a list of its arguments. Otherwise both sides are text."""

    inputs: list[Any]
    outputs: list[Any]
    function: str | None = None

    @property
    def names(self) -> frozenset[str]:
        return frozenset([self.function] if self.function else [])


@dataclass(frozen=True)
class Asserts:
    """`names` are those that the solution has to define. `setup` runs first, on both sides."""

    source: str
    names: frozenset[str]
    setup: str = ""


def read_tests(label: Any, row: Mapping[str, Any]) -> Pairs | Asserts:
    tests = _parsed(label)
    if isinstance(tests, Mapping) and tests.get("assert_case"):
        if any(tests.get("outputs") or ()):
            raise InputError("the tests have both 'assert_case' and 'outputs'; keep one")
        tests = tests["assert_case"]
    if isinstance(tests, list) and tests and all(map(_is_pair, tests)):
        inputs, outputs = ([one[key] for one in tests] for key in ("input", "output"))
        return _pairs(inputs, outputs, _function_of(tests, row))
    if isinstance(tests, Mapping) and tests.get("functional"):
        tests = tests["functional"]
    for keys in (("inputs", "outputs"), ("input", "output")):
        if isinstance(tests, Mapping) and set(keys) <= tests.keys():
            return _pairs(tests[keys[0]], tests[keys[1]], tests.get("fn_name"))
    if (source := _lines(tests)) is None:
        raise InputError(f"{_TAKES}, not {excerpt(repr(label), 60)}")
    if not source.strip():
        raise InputError("this row has no tests; remove it, or name their column with --label-key")
    return _asserts(source, row)


def _is_pair(test: Any) -> bool:
    return isinstance(test, Mapping) and {"input", "output"} <= test.keys()


def _function_of(tests: list[Mapping[str, Any]], row: Mapping[str, Any]) -> Any:
    """LiveCodeBench has its name in the row's `metadata`, and rLLM moves that into each test."""
    test, kind = tests[0], _kind_of(tests[0])
    if any((_kind_of(one), one.get("fn_name")) != (kind, test.get("fn_name")) for one in tests):
        raise InputError("a row's tests must all be of one program, or all of one function")
    if test.get("fn_name") or kind in ("stdin", "stdin_stdout"):
        return test.get("fn_name")
    for metadata in map(_parsed, (test.get("metadata"), Columns.of(row).value(row, "metadata"))):
        if isinstance(metadata, Mapping) and metadata.get("func_name"):
            return metadata["func_name"]
    raise InputError(f"tests of the type {excerpt(repr(kind), 40)} need their function's 'fn_name'")


def _kind_of(test: Mapping[str, Any]) -> Any:
    is_call = test.get("type") == "function_call"  # Other sets use `type` for anything.
    return test.get("testtype") or ("functional" if is_call else "stdin")


def _parsed(value: Any) -> Any:
    is_nested = isinstance(value, str) and re.match(r"""\s*(\{\s*["'}]|\[\s*["'{\]])""", value)
    return _json(value) if is_nested else value


def _json(text: str) -> Any:
    # APPS has numbers with more digits than int() will read.
    return read_nested(text, lambda digits: int(Decimal(digits)))


def _lines(value: Any) -> str | None:
    lines = value if isinstance(value, list) else [value or ""]
    return "\n".join(lines) if all(isinstance(line, str) for line in lines) else None


def _pairs(inputs: Any, outputs: Any, function: Any) -> Pairs:
    if not (isinstance(inputs, list) and isinstance(outputs, list) and len(inputs) == len(outputs)):
        raise InputError("the tests' inputs and outputs must be lists of the same length")
    if not inputs:
        raise InputError("this row has no tests; remove it")
    if not function:
        texts = list(map(_text, outputs))
        if not any(map(str.strip, texts)):
            raise InputError("no test expects any output, so an empty program would pass")
        return Pairs([_text(one).replace("\r\n", "\n") for one in inputs], texts)
    if all(isinstance(one, str) for one in inputs):  # verl has an argument's JSON on each line.
        inputs = [list(map(_json, filter(str.strip, one.split("\n")))) for one in inputs]
        outputs = [_json(one) if isinstance(one, str) else one for one in outputs]
    if not (isinstance(function, str) and all(isinstance(one, list) for one in inputs)):
        raise InputError("'fn_name' must be a name, and each input a list of its arguments")
    return Pairs([list(map(_with_number_keys, one)) for one in inputs], outputs, function)


def _text(value: Any) -> str:
    """APPS sometimes has a list of the lines."""
    if isinstance(value, list):
        return "".join(f"{_text(line)}\n" for line in value)
    if not isinstance(value, str | int | float):
        raise InputError(f"without 'fn_name', a test must be text, not {excerpt(repr(value), 60)}")
    return str(Decimal(value) if type(value) is int else value)


def _with_number_keys(argument: Any) -> Any:
    """JSON has made text of them, which APPS's own grader undoes too."""
    if isinstance(argument, dict) and all(re.fullmatch(r"-?\d{1,99}", str(k)) for k in argument):
        return {int(key): value for key, value in argument.items()}
    return argument


def _asserts(tests: str, row: Mapping[str, Any]) -> Asserts:
    columns = Columns.of(row)
    first = (_lines(_parsed(columns.value(row, key))) for key in _SETUP_KEYS)
    source, entry = "\n".join([*filter(None, first), tests]), columns.value(row, "entry_point")
    if entry and not (isinstance(entry, str) and entry.isidentifier()):
        raise InputError(f"'entry_point' must be a function's name, not {excerpt(repr(entry), 60)}")
    if entry and re.search(r"(?m)^def check\(\w", source) and "\ncheck(" not in source:
        source += f"\ncheck({entry})"  # HumanEval leaves that to the grader.
    try:
        source = _as_a_script(source)
        tree, table = _analysed(source)
    except InputError:
        raise
    except _NO_PYTHON as error:
        raise InputError(f"{_TAKES}, and these are no Python: {excerpt(error)}") from None
    if not any(isinstance(node, ast.Assert) for node in ast.walk(tree)):
        raise InputError(f"{_TAKES}, and these have no assert")
    free, setup = set(_globals_read(table)) - _defined(table) - _modules(tree), ""
    if isinstance(prompt := columns.value(row, "prompt"), list):  # As with --system-prompt.
        prompt = prompt[-1].get("content") if prompt and isinstance(prompt[-1], dict) else None
    if isinstance(prompt, str):
        entries = {entry} if entry else set(re.findall(r"(?m)^check\((\w+)\)", source))
        code = last_code_block(prompt, entries) or prompt
        with suppress(*_NO_PYTHON):
            if entries & (defined := _defined(_analysed(code)[1])):
                free, setup = free - defined | entries, code
    # A solution that could replace `abs` would pass whatever it returns.
    names = free - _PROVIDED | ({entry} if entry else set())
    if not names and len(free) != 1:  # But one of MBPP's tasks is to write `sum`.
        raise InputError(
            "the tests call no function that they leave to the solution; name it in a column "
            "'entry_point'"
        )
    return Asserts(source, frozenset(names or free), setup)


def _as_a_script(source: str) -> str:
    """Tests for pytest import the solution as a module, and leave their calls to pytest."""
    source = re.sub(r"(?m)^from solution import (?:\*|\w+(?:, *\w+)*) *$", "", source)
    tree = _analysed(source)[0]
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    for node in tree.body:
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        is_test = node.name.lower().startswith("test") and node.name not in used
        is_plain = isinstance(node, ast.FunctionDef) and not (node.args.args or node.decorator_list)
        if is_test and is_plain:
            source += f"\n{node.name}()"
        elif is_test or "TestCase" in " ".join(map(ast.unparse, getattr(node, "bases", ()))):
            raise InputError(f"{node.name} needs pytest or unittest; write it as plain asserts")
    return source


def _analysed(source: str) -> tuple[ast.Module, symtable.SymbolTable]:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source, "tests"), symtable.symtable(source, "tests", "exec")


def _globals_read(table: symtable.SymbolTable) -> Iterator[str]:
    yield from (s.get_name() for s in table.get_symbols() if s.is_global() and s.is_referenced())
    for inner in table.get_children():
        yield from _globals_read(inner)


def _defined(table: symtable.SymbolTable) -> set[str]:
    return {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}


def _modules(tree: ast.Module) -> set[str]:
    """Returns those that the tests use, as in `math.isclose`, with or without an import."""
    owners = (node.value for node in ast.walk(tree) if isinstance(node, ast.Attribute))
    return {owner.id for owner in owners if isinstance(owner, ast.Name)} & _MODULES
