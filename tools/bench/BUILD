load("//plugins/nccl:missing.bzl", "MISSING")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_installed_binary")

package(default_visibility = ["//tools:__subpackages__"])

plait_cc_library(
    name = "bench",
    srcs = ["benchmark.cc"],
    hdrs = [
        "benchmark.h",
        "device_library.h",
    ],
    deps = ["//tools/accelerator"],
)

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
        ":bench",
        "//plugins/nccl:library",
    ],
)
