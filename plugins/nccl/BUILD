load("@plait_cuda//:found.bzl", CUDA_PREFIX = "PREFIX")
load("@plait_nccl//:found.bzl", "ROOT")
load("//plugins/boundary:rules.bzl", "optional_plugin")
load("//testing/conformance:rules.bzl", "conformance_test")
load("//testing/harness:rules.bzl", "plait_api_test", "plait_shell_test", "unless_missing")
load("//tools/build:cc.bzl", "plait_cc_library")
load(":missing.bzl", "MISSING")

plait_cc_library(
    name = "library",
    srcs = ["library.cc"],
    hdrs = ["library.h"],
    copts = ["'-DPLAIT_NCCL_ROOT=\"%s\"'" % ROOT],
    tags = ["manual"],
    visibility = ["//tools/benchmarks/drivers:__pkg__"],
    deps = [
        "//core:plugin_header",
        "//plugins/boundary",
        "@plait_cuda//:library",
        "@plait_nccl//:library",
    ],
)

optional_plugin(
    name = "nccl",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = [
            "*_test.cc",
            "library.*",
            "test_*.h",
        ],
    ),
    missing = MISSING,
    visibility = ["//visibility:public"],
    deps = [
        ":library",
        "//plugins/boundary",
    ],
)

unless_missing(
    name = "simulated_conformance_test",
    args = ["--ranks=1,2,4"],
    data = ["//testing/devices:gpu"],
    env = {"LD_LIBRARY_PATH": "testing/devices"},
    missing = MISSING,
    plugin = ":libplait_nccl.so",
    rule = conformance_test,
)

unless_missing(
    name = "nccl_test",
    size = "medium",
    srcs = glob([
        "*_test.cc",
        "test_*.h",
    ]),
    engines = ["nccl"],
    missing = MISSING,
    rule = plait_api_test,
    deps = [
        "//testing/devices:cuda",
        "//testing/devices:linked_gpu",
        "//testing/harness:engines",
    ],
)

unless_missing(
    name = "machines_test",
    size = "medium",
    data = ["//testing/devices:gpu"],
    env = {"CUDA_PREFIX": CUDA_PREFIX},
    missing = MISSING,
    rule = plait_shell_test,
    tree = "//tools:plait",
)
