load("//tools/build:cc.bzl", "plait_cc_binary", "plait_cc_library")

plait_cc_library(
    name = "rpc",
    hdrs = [
        "scalars.h",
        "test_worker.h",
    ],
    visibility = ["//:project"],
    deps = [
        "//rpc",
        "//third_party:gtest",
    ],
)

plait_cc_binary(
    name = "visitor",
    testonly = True,
    srcs = ["visitor.cc"],
    visibility = ["//:project"],
    deps = [
        "//core:plait",
        "//rpc",
    ],
)
