"""Builds the Cython runtime. It needs a C++ compiler and no CUDA toolkit.

With TMCY_SANITIZE=1 the build is for AddressSanitizer and UBSan: see `make sanitize`.
"""

import os
import shlex
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup

if os.environ.get("TMCY_SANITIZE") == "1":
    link_flags = ["-fsanitize=address,undefined"]
    compile_flags = [*link_flags, "-fno-sanitize-recover=all", "-fno-wrapv", "-D_GLIBCXX_ASSERTIONS", "-O0", "-g1"]
else:
    link_flags = []
    compile_flags = ["-O2", "-g0", *shlex.split(os.environ.get("CXXFLAGS", ""))]  # the last -O counts

extensions = [
    Extension(
        ".".join(source.with_suffix("").parts),
        [str(source)],
        language="c++",
        libraries=["dl"],
        extra_compile_args=["-std=c++17", *compile_flags],
        extra_link_args=link_flags,
    )
    for source in sorted(Path("tmcy/runtime").rglob("*.pyx"))
]

setup(
    ext_modules=cythonize(extensions, language_level=3, compiler_directives={"cdivision": True, "auto_pickle": False}),
    options={"build_ext": {"parallel": os.cpu_count()}},
)
