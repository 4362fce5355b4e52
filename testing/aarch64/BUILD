# For tools/checks/aarch64.
load("//tools/build:cc.bzl", "plait_cc_binary")

platform(
    name = "aarch64",
    constraint_values = [
        "@platforms//cpu:aarch64",
        "@platforms//os:linux",
    ],
)

plait_cc_binary(
    name = "libemulate_children.so",
    srcs = ["emulate_children.c"],
    linkshared = True,
)
