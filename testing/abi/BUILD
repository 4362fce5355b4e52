load("//testing/harness:rules.bzl", "plait_shell_test")

plait_shell_test(
    name = "abi_test",
    size = "medium",
    data = glob(["1.0/**"]) + [
        "abi.sh",
        "libplait.abi",
        "old_strings.cc",
        "together.c",
        "//core/abi:c_api_test.c",
        "//plugins/example:example.c",
        "//plugins/kit:include/plait/kit.h",
        "//plugins/kit:matcher_headers",
        "//plugins/kit:sources",
    ],
)
