load("//plugins/nccl:missing.bzl", "MISSING")
load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_installed_binary")

# The scripts in tools/benchmarks compile the other drivers, against libraries that they install.
plait_installed_binary(
    name = "bare_nccl",
    srcs = ["nccl_main.cc"],
    library_directory = "../../lib",
    tags = ["manual"] if MISSING else [],
    deps = [
        "//core:headers",
        "//plugins/nccl:library",
        "//tools/plait:benchmark",
    ],
)

# It compares times, so it needs a quiet machine. tools/checks/release runs it.
plait_api_test(
    name = "pending_requests",
    size = "large",
    engines = [
        "mpi",
        "ucx",
    ],
    tags = ["manual"],
    deps = ["//testing/harness:matching"],
)

filegroup(
    name = "installed",
    srcs = [] if MISSING else [":bare_nccl"],
    visibility = ["//tools:all_but_testing"],
)
