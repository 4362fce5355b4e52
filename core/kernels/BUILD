load("//tools/build:cc.bzl", "plait_cc_library", "plait_unit_test")

package(default_visibility = ["//core:__subpackages__"])

INSTRUCTION_SETS = {
    "Avx2": [
        "-mavx2",
        "-mf16c",
    ],
    "Avx512": [
        "-mavx512bw",
        "-mavx512dq",
    ],
    "Portable": [],
}

[plait_cc_library(
    name = name.lower(),
    srcs = [
        "codecs.h",
        "vector_kernels.cc",
    ],
    # Fusing a multiply with an add would make the sets round differently.
    # Link-time optimization would drop the assembler's flag below.
    copts = [
        "-ffp-contract=off",
        "-fno-lto",
    ] + select({
        "//tools/build:x86_64": flags,
        "//conditions:default": [],
    }) + select({
        # On Skylake and its kin, a loop with a jump across a 32-byte boundary takes half as long again.
        "//tools/build:gcc_on_x86_64": ["-Wa,-mbranches-within-32B-boundaries"],
        "//conditions:default": [],
    }),
    local_defines = [
        "PLAIT_FIND_KERNEL=Find" + name,
        "PLAIT_FIND_WIDE_KERNEL=FindWide" + name,
    ],
    visibility = ["//visibility:private"],
    deps = [
        "//core:plugin_header",
        "//core/operation:traits",
        "//core/transport:shm_extension",
    ],
) for name, flags in INSTRUCTION_SETS.items()]

plait_cc_library(
    name = "kernels",
    srcs = ["kernels.cc"],
    hdrs = ["kernels.h"],
    visibility = [
        "//core:__subpackages__",
        "//plugins/shm:__pkg__",  # Only its tests.
    ],
    deps = [
        ":portable",
        "//core:plugin_header",
        "//core/operation",
        "//core/operation:traits",
        "//core/transport:shm_extension",
    ] + select({
        "//tools/build:x86_64": [
            ":avx2",
            ":avx512",
        ],
        "//conditions:default": [],
    }),
)

plait_unit_test(
    name = "kernels_test",
    size = "medium",
    tags = ["one-thread"],
    deps = [
        ":kernels",
        "//core:plait",
        "//testing/conformance:exercise",
    ],
)
