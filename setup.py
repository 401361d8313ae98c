"""Declares the C modules. They are optional: without a compiler, rfx installs and runs the portable way."""

from glob import glob

from setuptools import Extension, setup

# The kernels never look at errno or at floating-point flags. Saying so lets the compiler vectorize their loops.
FLAGS = ["-O2", "-g0", "-ftree-vectorize", "-fno-math-errno", "-fno-trapping-math", "-pthread"]

setup(
    ext_modules=[
        Extension(
            "rfx._engines._kernels",
            sources=["rfx/_engines/csrc/module.c"],
            depends=glob("rfx/_engines/csrc/*.h"),
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread", "-ldl", "-lm"],
            py_limited_api=True,
            optional=True,
        ),
        Extension("rfx._core._pattern", sources=["rfx/_core/pattern.c"], py_limited_api=True, optional=True),
    ]
)
