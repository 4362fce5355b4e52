load("//testing/harness:rules.bzl", "plait_shell_test")
load("//tools/build:cc.bzl", "plait_cc_plugin")

plait_cc_plugin(
    name = "buggy",
    srcs = glob([
        "*.cc",
        "*.h",
    ]),
    deps = ["//testing/plugins:load_shm"],
)

plait_shell_test(
    name = "faults_test",
    size = "medium",
    data = [
        ":libplait_buggy.so",
        "//testing/devices:libplait_heedless.so",
    ],
)

plait_shell_test(
    name = "age_and_process_test",
    size = "medium",
    data = [":libplait_buggy.so"],
)

plait_shell_test(
    name = "drawn_test",
    size = "medium",
    data = [":libplait_buggy.so"],
)
