load("//tools/build:cc.bzl", "plait_cc_library")

plait_cc_library(
    name = "accelerator",
    srcs = ["accelerator.cc"],
    hdrs = ["accelerator.h"],
    visibility = ["//:project"],
    deps = ["//core:headers"],
)
