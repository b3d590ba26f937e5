"""How setuptools compiles the engine, as the module `embervault.ffi._engine`."""

import re
from pathlib import Path

from cffi import FFI

ENGINE = Path("ffi/engine")
PUBLIC_HEADERS = ("port.h", "device.h", "embervault.h")

# Results must not depend on the compiler or the processor: no fast-math, no fused multiply-add.
FLAGS = ["-std=gnu11", "-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]

CALLBACKS = """
extern "Python" {
    ev_status port_pull(void *, const ev_batch *, void *);
    ev_status port_push(void *, const ev_batch *, const ev_update *);
    ev_status device_append(void *, uint64_t, uint64_t, const uint8_t *, uint64_t, bool);
    ev_status device_view(void *, uint64_t, uint64_t, const uint8_t **, uint64_t *);
    ev_status device_sync(void *);
    ev_status device_remove(void *, uint64_t);
    ev_status device_keep_only(void *, const ev_extent *, uint64_t);
}
"""

builder = FFI()
for header in PUBLIC_HEADERS:
    # Of the preprocessor's lines, cffi reads only those that define a number.
    builder.cdef(re.sub(r"(?m)^#(?!define \w+ \d).*$", "", (ENGINE / header).read_text()))
builder.cdef(CALLBACKS)
builder.set_source(
    "embervault.ffi._engine",
    '#include "embervault.h"',
    sources=sorted(map(str, ENGINE.glob("*.c"))),
    depends=sorted(str(path) for path in ENGINE.iterdir() if path.suffix != ".c"),
    include_dirs=[str(ENGINE)],
    define_macros=[("_GNU_SOURCE", "1")],
    undef_macros=["NDEBUG"],
    libraries=["m", "dl", "pthread"],
    extra_compile_args=[*FLAGS, "-g0", "-Wall", "-Wextra"],
    # Calls between the engine's files go straight there, not through the linker's table.
    extra_link_args=["-Wl,-Bsymbolic"],
)
