load("//testing/harness:rules.bzl", "plait_shell_test")
load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library")

plait_cc_library(
    name = "contract",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    copts = TEST_COPTS,
    visibility = ["//testing/conformance:__pkg__"],
    deps = [
        "//core:plugin_header",
        "//testing/conformance:suite",
        "//tools/support:cli",
    ],
    alwayslink = True,
)

plait_shell_test(
    name = "contract_test",
    size = "medium",
    data = [
        "//:manual",
        "//testing/plugins:libplait_careless.so",
        "//testing/plugins:tcp.c",
    ],
)
