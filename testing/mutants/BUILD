load("//testing/harness:rules.bzl", "plait_shell_test")
load("//tools/build:cc.bzl", "plait_cc_library", "plait_cc_plugin", "plait_installed_binary", "plait_unit_test")
load("//tools/build:script.bzl", "script_binary")

plait_cc_library(
    name = "definitions",
    srcs = [
        "conditions.cc",
        "effects.cc",
        "job.cc",
        "mutant.cc",
    ],
    hdrs = [
        "call.h",
        "conditions.h",
        "effects.h",
        "job.h",
        "mutant.h",
        "random.h",
    ],
    deps = ["//core:plugin_header"],
)

plait_cc_plugin(
    name = "mutant",
    srcs = [
        "observer.cc",
        "observer.h",
        "plugin.cc",
    ],
    deps = [
        ":definitions",
        "//testing/plugins:load_shm",
    ],
)

plait_installed_binary(
    name = "mutants",
    srcs = [
        "mutants_main.cc",
        "witness.cc",
        "witness.h",
    ],
    data = ["//testing/harness:sdk"],
    library_directory = "../harness/sdk.tree/lib",
    deps = [
        ":definitions",
        "//core:headers",
    ],
)

script_binary(
    name = "power",
    data = [
        "runs.py",
        ":libplait_mutant.so",
        ":mutants",
    ],
    script = "power.py",
)

plait_unit_test(
    name = "mutant_test",
    copts = ["-O0"],
    deps = [
        ":definitions",
        "//core:plait",
    ],
)

plait_shell_test(
    name = "power_test",
    size = "medium",
    data = [":power"],
    tags = ["no-sanitizer"],
)
