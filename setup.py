"""Builds the Cython runtime. It needs a C++ compiler and no CUDA toolkit."""

import os
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

extensions = [
    Extension(
        f"tmcy.runtime.{source.stem}",
        [str(source)],
        language="c++",
        libraries=["dl"],
        extra_compile_args=["-std=c++17", "-O2", "-g0"],
    )
    for source in sorted(Path("tmcy/runtime").glob("*.pyx"))
]

setup(
    ext_modules=cythonize(extensions, language_level=3, compiler_directives={"cdivision": True, "auto_pickle": False}),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
