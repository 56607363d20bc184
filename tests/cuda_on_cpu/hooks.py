"""Redirects the functions of CuPy's CUDA bindings to Python.

CuPy's Cython modules call each other through C function pointers, which they fetch from the
capsules in `__pyx_capi__` when they are imported. Replacing those pointers before `import cupy`
leaves all the rest of the wheel real. (A fake libcuda can't do this job: the CUDA runtime is
linked statically, and asks the driver for undocumented tables.)

Each pointer is replaced by a generated C function, because a ctypes callback can't raise.
"""

import atexit
import ctypes
import re
from collections.abc import Callable
from types import ModuleType

from . import cache
from .compiler import run_compiler

# Each C type that can be passed on, with its letter for PyObject_CallFunction.
_FORMATS = {"int": "i", "unsigned int": "I", "intptr_t": "l", "size_t": "k", "PyObject *": "O"}
# Cython signals an exception by one of these values, or checks for one after every call.
_ERROR_VALUES = {"int": "-1", "unsigned int": "0", "intptr_t": "0", "size_t": "-1", "float": "0"}

_PREAMBLE = """
#include <stddef.h>
#include <stdint.h>
struct PyObject;
struct Optional { int count, first; };
extern "C" {
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
PyObject* PyLong_FromLong(long);
long PyLong_AsLong(PyObject*);
double PyFloat_AsDouble(PyObject*);
void Py_DecRef(PyObject*);
int exiting;
"""

_python = ctypes.PyDLL(None)
_python.PyCapsule_GetName.restype = ctypes.c_char_p
_python.PyCapsule_GetName.argtypes = [ctypes.py_object]
_python.PyCapsule_SetPointer.argtypes = [ctypes.py_object, ctypes.c_void_p]
_python.Py_IncRef.argtypes = [ctypes.py_object]


def _trampoline(name: str, *, signature: str) -> str | None:
    """C source that calls the Python object `target_<name>`; None if no C types are known."""
    match = re.fullmatch(r"(.*?) ?\((.*)\)", signature)
    if match is None:
        return None
    result = "PyObject *" if match[1].endswith("*") else match[1]
    listed = match[2].split(", ")
    types = [entry for entry in listed if entry != "void" and "__pyx_" not in entry]
    if not set(types) <= set(_FORMATS) or result not in {"PyObject *", *_ERROR_VALUES}:
        return None

    parameters = [f"{entry} a{position}" for position, entry in enumerate(types)]
    formats = "".join(_FORMATS[entry] for entry in types)
    values = "".join(f", a{position}" for position in range(len(types)))
    call = f'PyObject_CallFunction(target_{name}, "({formats})"{values})'
    if "__pyx_optional_args" in listed[-1]:
        parameters += ["int skip_dispatch", "Optional* optional"]
        longer = f'PyObject_CallFunction(target_{name}, "({formats}i)"{values}, optional->first)'
        call = f"optional && optional->count ? {longer} : {call}"

    if result == "PyObject *":
        ending = "return object;"
    else:
        convert = "PyFloat_AsDouble" if result == "float" else "PyLong_AsLong"
        ending = f"""if (!object) return {_ERROR_VALUES[result]};
          {result} value = {convert}(object);
          Py_DecRef(object);
          return value;"""
    return f"""
        PyObject* target_{name};
        {result} hook_{name}({", ".join(parameters)}) {{
          PyObject* object = exiting ? PyLong_FromLong(0) : {call};
          {ending}
        }}"""


def redirect(module: ModuleType, *, replacement_for: Callable[[str], Callable | None]) -> None:
    """Replace each function of `module` for which `replacement_for(name)` gives another."""
    sources, replacements = [], {}
    for name, capsule in sorted(module.__pyx_capi__.items()):
        source = _trampoline(name, signature=_python.PyCapsule_GetName(capsule).decode())
        if source and (replacement := replacement_for(name)):
            sources.append(source)
            replacements[name] = replacement

    unit = _PREAMBLE + "".join(sources) + "\n}\n"
    flags = ("-shared", "-fPIC", "-nostdlib", "-xc++", "-")
    path = cache.cached_file(
        f"hooks/{cache.digest(unit, flags)}.so",
        write=lambda path: run_compiler(*flags, "-o", path, source=unit),
    )
    library = ctypes.CDLL(str(path))
    for name, replacement in replacements.items():
        _python.Py_IncRef(replacement)  # The library holds it for good.
        ctypes.c_void_p.in_dll(library, f"target_{name}").value = id(replacement)
        hook = ctypes.cast(library[f"hook_{name}"], ctypes.c_void_p)
        _python.PyCapsule_SetPointer(module.__pyx_capi__[name], hook)
        setattr(module, name, replacement)
    # CuPy's destructors run after this package has been torn down.
    atexit.register(setattr, ctypes.c_int.in_dll(library, "exiting"), "value", 1)
