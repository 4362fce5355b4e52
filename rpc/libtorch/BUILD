load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//:project"])

exports_files(["include/plait/libtorch/rpc.hpp"])

SOURCES = glob(["*.cc"]) + glob(["*.h"])

filegroup(
    name = "sources",
    srcs = SOURCES,
)

plait_cc_library(
    name = "libtorch",
    srcs = SOURCES,
    hdrs = ["include/plait/libtorch/rpc.hpp"],
    includes = ["include"],
    unit = "rpc_adapter.cc",
    visibility = ["//visibility:public"],
    deps = [
        "//ddp/libtorch",
        "//ddp/libtorch:torch",
        "//rpc",
    ],
)
