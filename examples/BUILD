load("@plait_torch//:found.bzl", "MISSING")
load("//testing/harness:rules.bzl", "plait_shell_test", "unless_missing")
load("//tools/build:cc.bzl", "plait_cc_binary")

package(default_visibility = ["//:project"])

exports_files([
    "allreduce.c",
    "survive.cc",
])

plait_cc_binary(
    name = "allreduce",
    srcs = ["allreduce.c"],
    deps = ["//core:plait"],
)

[plait_cc_binary(
    name = name,
    srcs = [name + ".cc"],
    deps = ["//core:plait"],
) for name in ("heal", "survive")]

plait_shell_test(
    name = "examples_test",
    data = [
        ":allreduce",
        ":survive",
    ],
    tree = "//tools:plait",
)

# Their work is all in libtorch, whose headers are slow to optimize.
UNOPTIMIZED = [
    "-O0",
    "-U_FORTIFY_SOURCE",
]

plait_cc_binary(
    name = "digits",
    srcs = ["digits.cc"],
    copts = UNOPTIMIZED,
    tags = ["manual"] if MISSING else [],
    deps = [
        "//core:plait",
        "//ddp/libtorch",
        "@plait_torch//:program",
    ],
)

plait_cc_binary(
    name = "pipeline",
    srcs = ["pipeline.cc"],
    copts = UNOPTIMIZED,
    tags = ["manual"] if MISSING else [],
    deps = [
        "//core:plait",
        "//rpc/libtorch",
        "@plait_torch//:program",
    ],
)

unless_missing(
    name = "training_test",
    size = "medium",
    data = [
        "digits.py",
        "parameter_server.py",
        "remote_embedding.py",
        ":digits",
        ":pipeline",
        "//pytorch:package",
        "@plait_torch//:python",
    ],
    missing = MISSING,
    rule = plait_shell_test,
    tree = "//tools:plait",
)
