load("//plugins/nccl:missing.bzl", "MISSING")
load("//tools/build:cc.bzl", "plait_installed_binary")

# The scripts in tools/benchmarks compile the other drivers, against libraries that they install.
plait_installed_binary(
    name = "bare_nccl",
    srcs = ["missing_main.cc" if MISSING else "nccl_main.cc"],
    copts = ["'-DPLAIT_MISSING=\"%s\"'" % MISSING],
    library_directory = "../../lib",
    visibility = [
        "//pytorch:__pkg__",
        "//tools:__pkg__",
    ],
    deps = [] if MISSING else [
        "//plugins/nccl:library",
        "//tools/plait:benchmark",
    ],
)
