load("//plugins/nccl:missing.bzl", "MISSING")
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

filegroup(
    name = "installed",
    srcs = [] if MISSING else [":bare_nccl"],
    visibility = ["//tools:all_but_testing"],
)
