"""Each top-level folder `X` installs as `embervault.X`; the rest is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

FOLDERS = ("ffi", "storage", "ps", "tfbridge", "tools")
PACKAGES = [init.parent for folder in FOLDERS for init in Path(folder).rglob("__init__.py")]

setup(
    packages=[".".join(("embervault", *package.parts)) for package in PACKAGES],
    package_dir={f"embervault.{folder}": folder for folder in FOLDERS},
    package_data={"": ["py.typed", "*.pyi", "*.html"]},
    cffi_modules=["ffi/build.py:builder"],
    ext_modules=[
        # A plain shared library that TensorFlow loads; Python never imports it.
        Extension(
            "embervault.tfbridge._ops",
            sources=sorted(map(str, Path("tfbridge/ops").glob("*.c"))),
            depends=sorted(map(str, Path("tfbridge/ops").glob("*.h"))),
            include_dirs=["ffi/engine"],
            libraries=["dl"],
            extra_compile_args=["-std=c11", "-O2", "-Wall", "-Wextra"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
