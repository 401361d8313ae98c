"""Declares the C modules. They are optional: without a compiler, rfx installs and runs the portable way."""

import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The kernels never look at errno or at floating-point flags. Saying so lets the compiler vectorize their loops.
GCC_FLAGS = ["-O2", "-g0", "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math"]
MSVC_FLAGS = ["/O2", "/std:c11", "/experimental:c11atomics"]
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))  # such a Python has no stable ABI


class Build(build_ext):
    def build_extension(self, extension: Extension) -> None:
        if self.compiler.compiler_type == "msvc":
            extension.extra_compile_args = MSVC_FLAGS
        else:
            threads = ["-pthread"] if sysconfig.get_config_var("HAVE_PTHREAD_H") else []
            extension.extra_compile_args, extension.extra_link_args = [*GCC_FLAGS, *threads], [*threads, "-lm"]
        super().build_extension(extension)


def module(name: str, source: str, headers: list[str]) -> Extension:
    macros = [("Py_GIL_DISABLED", "1")] if FREE_THREADED else []  # the sources ask before they include Python.h
    return Extension(
        name, [source], depends=headers, define_macros=macros, py_limited_api=not FREE_THREADED, optional=True
    )


setup(
    ext_modules=[
        module("rfx._engines._kernels", "rfx/_engines/native/csrc/module.c", glob("rfx/_engines/native/csrc/*.h")),
        module("rfx._core._pattern", "rfx/_core/pattern.c", []),
    ],
    cmdclass={"build_ext": Build},
    options={} if FREE_THREADED else {"bdist_wheel": {"py_limited_api": "cp311"}},
)
