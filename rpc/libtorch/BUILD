load("//tools/build:cc.bzl", "plait_cc_library")

filegroup(
    name = "headers",
    srcs = glob(["include/plait/libtorch/*"]),
    visibility = ["//:project"],
)

# Only headers, since they are compiled against the program's own libtorch.
plait_cc_library(
    name = "libtorch",
    hdrs = [":headers"],
    includes = ["include"],
    visibility = ["//visibility:public"],
    deps = [
        "//ddp/libtorch",
        "//rpc",
    ],
)
