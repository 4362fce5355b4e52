load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//:project"])

# The libtorch that both adapters are compiled against. By default, whichever the compiler finds.
label_flag(
    name = "torch",
    build_setting_default = ":no_torch",
    visibility = ["//visibility:public"],
)

plait_cc_library(name = "no_torch")

exports_files(
    ["tensors.h"],
    visibility = ["//python:__pkg__"],
)

SOURCES = glob(["*.cc"]) + glob(["*.h"])

filegroup(
    name = "headers",
    srcs = glob(["include/plait/libtorch/*"]),
)

filegroup(
    name = "sources",
    srcs = SOURCES,
)

plait_cc_library(
    name = "libtorch",
    srcs = SOURCES,
    hdrs = [
        "tensors.h",
        ":headers",
    ],
    includes = ["include"],
    unit = "ddp_adapter.cc",
    visibility = ["//visibility:public"],
    deps = [
        ":torch",
        "//core:headers",
        "//core:plugin_header",
        "//ddp",
    ],
)
