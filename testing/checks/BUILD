# Shows that the checks themselves work.
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_test")

# tools/checks/lint expects to reject each of these.
plait_cc_library(
    name = "violations",
    srcs = [
        "indirect_include.cc",
        "unguarded_access.cc",
        "zero_pointer.cc",
    ],
    tags = ["manual"],
    deps = [
        "//core:plugin_header",
        "//tools/support:report",
    ],
)

plait_cc_test(
    name = "assertions_test",
    srcs = ["assertions_test.cc"],
    # .ci/run names it under the sanitizers.
    tags = ["manual"],
    deps = ["//third_party:gtest_main"],
)
