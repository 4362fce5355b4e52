load("//tools/build:cc.bzl", "plait_cc_binary")
load("//tools/build:script.bzl", "script_binary")

plait_cc_binary(
    name = "libshake.so",
    srcs = ["shake.c"],
    # Or some of the functions that it replaces would be inline.
    copts = ["-U_FORTIFY_SOURCE"],
    linkshared = True,
)

script_binary(
    name = "shake",
    data = [":libshake.so"],
    script = "shake.sh",
)
