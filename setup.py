"""Declares the C kernels. They are optional: without a compiler, rfx installs and moves rows the portable way."""

from setuptools import Extension, setup

setup(
    ext_modules=[
        Extension(
            "rfx._kernels",
            sources=["rfx/_kernels.c"],
            depends=["rfx/_arrays.h", "rfx/_threads.h"],
            extra_compile_args=["-O3", "-pthread"],
            extra_link_args=["-pthread", "-ldl"],
            py_limited_api=True,
            optional=True,
        )
    ]
)
