load("//tools/build:cc.bzl", "plait_cc_library")

# The Python package ships these, and compiles them for the user's PyTorch.
filegroup(
    name = "sources",
    srcs = glob(["*.cc"]) + glob(["*.h"]),
    visibility = ["//python:__pkg__"],
)

plait_cc_library(
    name = "csrc",
    srcs = glob(["*.cc"]) + glob(["*.h"]),
    # It needs a PyTorch, and //pytorch:_C.so knows if there is one.
    tags = ["manual"],
    visibility = ["//pytorch:__pkg__"],
    deps = [
        "//core:headers",
        "//core:plugin_header",
        "//ddp",
        "//ddp:fork_copies",
        "//ddp/libtorch",
        "//rpc",
        "//rpc/libtorch",
        "@plait_torch//:library",
    ],
    alwayslink = True,
)
