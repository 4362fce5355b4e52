load("//testing/harness:rules.bzl", "plait_api_test")
load("//testing/hosts:rules.bzl", "hosts_test")
load("//tools/build:cc.bzl", "plait_archive", "plait_cc_binary", "plait_cc_library")

package(default_visibility = ["//:project"])

filegroup(
    name = "headers",
    srcs = glob(["include/plait/*"]),
)

# A program adds //core:plait, or links libplait.so in its own way.
plait_cc_library(
    name = "rpc",
    srcs = glob(
        [
            "*.cc",
            "*.h",
            "autograd/*",
        ],
        exclude = [
            "*_test.cc",
            "bench.cc",
        ],
    ),
    hdrs = [":headers"],
    includes = ["include"],
    visibility = ["//visibility:public"],
    deps = ["//core:headers"],
)

# The parser alone, for the fuzzer. ":rpc" compiles it too, since it is installed as one archive.
plait_cc_library(
    name = "wire",
    srcs = ["wire.cc"],
    hdrs = [
        "signer.h",
        "siphash.h",
        "wire.h",
        ":headers",
    ],
    includes = ["include"],
    deps = ["//core:headers"],
)

# For the tests of internals.
plait_cc_library(
    name = "private_headers",
    textual_hdrs = glob(["*.h"]),
    visibility = ["//visibility:private"],
)

plait_archive(
    name = "archive",
    library = "rpc",
)

plait_api_test(
    name = "agent_test",
    size = "medium",
    deps = ["//testing/rpc"],
)

plait_api_test(
    name = "out_of_memory_test",
    deps = [
        ":private_headers",
        "//testing/rpc",
    ],
)

plait_api_test(
    name = "signer_test",
    deps = [
        ":private_headers",
        "//testing/plugins:wrapper",
        "//testing/rpc",
        "//third_party:sodium",
    ],
)

plait_api_test(
    name = "transport_test",
    deps = [
        ":private_headers",
        ":rpc",
    ],
)

plait_cc_binary(
    name = "bench",
    srcs = ["bench.cc"],
    deps = [
        ":rpc",
        "//core:plait",
    ],
)

plait_api_test(
    name = "changes_test",
    deps = [
        ":private_headers",
        ":rpc",
    ],
)

plait_api_test(
    name = "membership_test",
    size = "medium",
    deps = [
        "//testing/harness:engines",
        "//testing/rpc",
    ],
)

# tools/checks/release runs it for longer, on each backend.
plait_api_test(
    name = "churn_test",
    size = "medium",
    # What malloc caches for each thread would count as in use.
    env = {"GLIBC_TUNABLES": "glibc.malloc.tcache_count=0"},
    deps = [
        "//testing/harness:engines",
        "//testing/rpc",
        "//testing/soak:usage",
        "//third_party:gflags",
    ],
)

hosts_test(
    name = "hosts_test",
    data = ["//testing/rpc:visitor"],
    tags = ["no-sanitizer"],
)
