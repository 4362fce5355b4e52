# Simulated hardware. What needs CUDA's headers is built only for a test that has them.
load("//testing/conformance:rules.bzl", "conformance_test")
load("//tools/build:cc.bzl", "plait_cc_binary", "plait_cc_library", "plait_cc_plugin")

package(default_visibility = ["//:project"])

plait_cc_library(
    name = "hardware",
    srcs = ["hardware.cc"],
    hdrs = ["hardware.h"],
    alwayslink = True,
)

plait_cc_binary(
    name = "libcuda.so.1",
    srcs = [
        "cuda_controls.h",
        "cuda_driver.cc",
        "cuda_graphs.cc",
        "cuda_graphs.h",
    ],
    linkopts = ["-Wl,-soname,libcuda.so.1"],
    linkshared = True,
    tags = ["manual"],
    deps = [
        ":hardware",
        "@plait_cuda//:library",
    ],
)

plait_cc_library(
    name = "cuda",
    srcs = [":libcuda.so.1"],
    hdrs = [
        "cuda_controls.h",
        "hardware.h",
        "nccl_controls.h",
    ],
    tags = ["manual"],
    deps = [
        "@plait_cuda//:library",
        "@plait_nccl//:library",
    ],
)

plait_cc_library(
    name = "nccl_kernels",
    srcs = [
        "nccl_connections.cc",
        "nccl_kernels.cc",
        "wires.cc",
    ],
    hdrs = [
        "nccl_connections.h",
        "nccl_kernels.h",
        "wires.h",
    ],
    tags = ["manual"],
    deps = [":cuda"],
)

[plait_cc_binary(
    name = directory + "libnccl.so.2",
    srcs = ["nccl_api.cc"],
    linkopts = ["-Wl,-soname,libnccl.so.2"],
    linkshared = True,
    local_defines = defines,
    tags = ["manual"],
    deps = [
        ":nccl_kernels",
        "//testing/devices:cuda",
    ],
) for directory, defines in [
    ("", []),
    (
        "old/lib/",
        ["SIMULATE_OLD_NCCL"],
    ),
]]

# For LD_LIBRARY_PATH.
filegroup(
    name = "gpu",
    srcs = [
        ":libcuda.so.1",
        ":libnccl.so.2",
        ":old/lib/libnccl.so.2",
    ],
    tags = ["manual"],
)

plait_cc_library(
    name = "linked_gpu",
    srcs = [":libnccl.so.2"],
    hdrs = ["gate.h"],
    tags = ["manual"],
    deps = [
        ":cuda",
        "//tools/support:accelerator",
    ],
)

[plait_cc_plugin(
    name = name,
    srcs = ["imaginary.cc"],
    local_defines = defines,
    deps = [
        ":hardware",
        "//testing/plugins:wrapper",
    ],
) for name, defines in [
    ("imaginary", []),
    (
        "heedless",
        ["IGNORES_STREAMS"],
    ),
]]

# The nccl plugin under the same name, so that PyTorch's imaginary device can run on it.
plait_cc_binary(
    name = "over_nccl/libplait_imaginary.so",
    srcs = ["imaginary_over_nccl.cc"],
    linkshared = True,
    deps = ["//core:plugin_header"],
)

conformance_test(
    name = "imaginary_conformance_test",
    args = [
        "--ranks=1,2,3",
        "--filter=-AGE-*,-PRC-*",
    ],
    plugin = ":libplait_imaginary.so",
)

conformance_test(
    name = "staged_conformance_test",
    args = [
        "--provider=$(rootpath :libplait_imaginary.so)",
        "--ranks=1,3",
        "--filter=-PLG-*,-PRC-*",
    ],
    data = [":libplait_imaginary.so"],
    plugin = "//plugins/shm:libplait_shm.so",
)

# What the ccl template of `plait new` runs on.
filegroup(
    name = "for_template",
    srcs = [
        "hardware.cc",
        "hardware.h",
        "wires.cc",
        "wires.h",
    ],
)
