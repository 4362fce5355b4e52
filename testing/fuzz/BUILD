load("//tools/build:cc.bzl", "plait_cc_binary", "plait_cc_library", "plait_cc_test")

plait_cc_library(
    name = "parsers",
    srcs = ["parsers.cc"],
    hdrs = ["parsers.h"],
    deps = [
        "//core/membership",
        "//core/registry",
        "//plugins/kit:test_ranks",
        "//rpc:wire",
        "//tools/trace",
    ],
    alwayslink = True,
)

plait_cc_test(
    name = "seeds_test",
    srcs = ["seeds_test.cc"],
    deps = [
        ":parsers",
        "//third_party:gtest_main",
    ],
)

# Needs clang's libFuzzer, so tools/fuzz builds it and `//...` does not.
plait_cc_binary(
    name = "fuzzer",
    linkopts = ["-fsanitize=fuzzer"],
    tags = ["manual"],
    deps = [":parsers"],
)
