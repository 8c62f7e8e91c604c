"""Takes repeated work out of Triton's interpreter, whose speed limits what CI can cover."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

_INTEGERS, _FLOATS = {"int32", "int64", int}, {"fp32", float, int}
_COMPARISONS = {
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
_ARITHMETIC = {"add": np.add, "sub": np.subtract, "mul": np.multiply}
_BITWISE = {"and": np.bitwise_and, "or": np.bitwise_or}


def install(interpreter):
    # The arguments are on the host already.
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None
    # It works out for every integer operation whether it overflows, and then ignores the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    _remember_numpy_dtypes(interpreter)
    _patch_language_once(interpreter)


def _remember_numpy_dtypes(interpreter):
    look_up, known = interpreter._get_np_dtype, {}

    def numpy_dtype(dtype):
        if dtype.name not in known:
            known[dtype.name] = look_up(dtype)
        return known[dtype.name]

    interpreter._get_np_dtype = numpy_dtype


def _patch_language_once(interpreter):
    """It patches all of `triton.language` at each launch and at each call of a helper.

    It then undoes that for the compiler's sake, but this process never compiles.
    """
    patch_language, patched = interpreter._patch_lang, set()
    nothing_to_undo = SimpleNamespace(restore=lambda: None)

    def patch_once(function):
        if function.__module__ not in patched:
            patch_language(function)
            # Triton 3.6 calls `int` on an array of one axis, which numpy refuses from 2.4 on.
            interpreter.tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())
            if not patched:
                _shorten_operators(interpreter)
            patched.add(function.__module__)
        return nothing_to_undo

    interpreter._patch_lang = patch_once


def _shorten_operators(interpreter):
    tensor = interpreter.tl.tensor
    for name in (*_COMPARISONS, *_ARITHMETIC, *_BITWISE):
        method = f"__{name}__"
        setattr(tensor, method, _with_shortcut(interpreter, name, getattr(tensor, method)))


def _with_shortcut(interpreter, name, checked):
    """Triton checks the types and derives the result's once. After that, numpy alone runs."""
    tensor, constexpr, shortcuts = interpreter.tl.tensor, interpreter.tl.constexpr, {}

    def operate(left, right, **options):
        other = right.value if type(right) is constexpr else right
        if type(other) is tensor:
            key, values = (left.type.name, other.type.name), other.handle.data
        elif type(other) in (int, float):
            key, values = (left.type.name, type(other), other), other
        else:
            return checked(left, right, **options)
        if shortcut := shortcuts.get(key):
            function, model = shortcut
            result = object.__new__(tensor)
            handle = interpreter.TensorHandle(
                function(left.handle.data, values), model.handle.dtype
            )
            result.__dict__ = model.__dict__ | {"handle": handle}
            return result
        result = checked(left, right, **options)
        if key not in shortcuts:
            function = _in_numpy(name, left, other.dtype.name if values is not other else key[1])
            agrees = function and _same(function(left.handle.data, values), result.handle.data)
            shortcuts[key] = (function, result) if agrees else None
        return result

    return operate


def _in_numpy(name, left, right_type):
    """Returns None unless numpy's rules for these operands are Triton's."""
    types = {left.dtype.name, right_type}
    if left.dtype.is_ptr():
        if name != "add" or right_type not in _INTEGERS:
            return None
        size = max(1, left.dtype.element_ty.primitive_bitwidth // 8)
        return lambda base, offsets: base + (np.asarray(offsets, np.int64) * size).astype(np.uint64)
    if name in _BITWISE:
        return _BITWISE[name] if types == {"int1"} or types <= _INTEGERS else None
    return (_ARITHMETIC | _COMPARISONS)[name] if types <= _INTEGERS or types <= _FLOATS else None


def _same(a, b):
    return a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
