load("//tools/build:cc.bzl", "plait_cc_binary", "plait_cc_test")

FUZZ_TARGETS = [
    "//testing/fuzz:parsers",
    "//tools/plait:dumps_fuzz_target",
]

plait_cc_test(
    name = "seeds_test",
    deps = FUZZ_TARGETS + ["//testing/fuzz:seeds"],
)

# Needs clang's libFuzzer, so tools/checks/fuzz builds it and `//...` does not.
plait_cc_binary(
    name = "fuzzer",
    testonly = True,
    linkopts = ["-fsanitize=fuzzer"],
    tags = ["manual"],
    deps = FUZZ_TARGETS,
)
