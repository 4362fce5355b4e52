load("//testing/harness:rules.bzl", "plait_shell_test")
load("//tools/build:cc.bzl", "TEST_COPTS", "plait_cc_library", "plait_installed_binary")
load("//tools/build:installed.bzl", "SUITE")
load("//tools/build:tree.bzl", "installed_tree")

exports_files(["conformance_test.sh"])

plait_cc_library(
    name = "exercise",
    srcs = [
        "buffer.cc",
        "data.cc",
        "exercise.cc",
        "pages.cc",
        "reference.cc",
        "spec.cc",
    ],
    hdrs = [
        "buffer.h",
        "data.h",
        "exercise.h",
        "pages.h",
        "reference.h",
        "spec.h",
    ],
    visibility = ["//:project"],
    deps = [
        "//core:headers",
        "//third_party:gtest",
        "//tools/support:accelerator",
    ],
)

plait_cc_library(
    name = "suite",
    srcs = [
        "assertions.cc",
        "runner/call_log.h",
        "runner/inventory.h",
        "runner/protocol.h",
        "runner/secrets.h",
        "suite.cc",
    ],
    hdrs = [
        "assertions.h",
        "cases/support.h",
        "suite.h",
    ],
    visibility = [":__subpackages__"],
    deps = [
        ":exercise",
        "//core:headers",
        "//testing/conformance/generator",
        "//testing/conformance/process:facts",
        "//tools/support:process",
    ],
)

plait_cc_library(
    name = "cases",
    srcs = glob(["cases/*.cc"]),
    copts = TEST_COPTS,
    deps = [
        ":suite",
        "//ddp",
        "//testing/rpc",
        "//tools/support:cli",
        "//tools/support:process",
    ],
    alwayslink = True,
)

plait_installed_binary(
    name = "conformance",
    srcs = glob(["runner/*"]),
    copts = TEST_COPTS,
    library_directory = "../../lib",
    # For runner/call_log.cc.
    linkopts = ["-Wl,--wrap=plait_" + name for name in [
        "group_admit",
        "group_create",
        "group_destroy",
        "group_join",
        "group_merge",
        "group_post",
        "group_post_batch",
        "group_run",
        "group_shrink",
        "group_subgroup",
        "request_wait",
    ]] + [
        # For runner/inventory.cc.
        "-Wl,--export-dynamic-symbol=getenv",
        "-Wl,--export-dynamic-symbol=secure_getenv",
    ],
    visibility = ["//:project"],
    deps = [
        ":cases",
        "//core:headers",
        "//testing/conformance:exercise",
        "//testing/conformance:suite",
        "//testing/conformance/age",
        "//testing/conformance/contract",
        "//testing/conformance/drawn",
        "//testing/conformance/generator",
        "//testing/conformance/process",
        "//third_party:json",
        "//third_party:sodium",
        "//tools/support:cli",
        "//tools/support:process",
        "//tools/support:report",
    ],
)

genrule(
    name = "requirements",
    srcs = ["//:docs/requirements.md"],
    outs = ["requirements.tsv"],
    cmd = r"sed -nE 's/`//g; s/\[([^]]*)\]\([^)]*\)/\1/g; s/^\| ([A-Z0-9]+-[0-9]+) \| ([^|]*) \|.*/\1\t\2/p' $< >$@",
    visibility = ["//:project"],
)

installed_tree(
    name = "suite_alone",
    files = SUITE,
    main = "libexec/plait/conformance",
    visibility = ["//visibility:public"],
)

plait_shell_test(
    name = "suite_test",
    size = "medium",
    data = [
        "//testing/plugins:libplait_faulty.so",
    ],
)
