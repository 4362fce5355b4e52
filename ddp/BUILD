load("//testing/harness:rules.bzl", "plait_api_test")
load("//tools/build:cc.bzl", "plait_archive", "plait_cc_library")

package(default_visibility = ["//:project"])

exports_files([
    "fork_copies.h",
    "include/plait/ddp.hpp",
])

# A program adds //core:plait, or links libplait.so in its own way.
plait_cc_library(
    name = "ddp",
    srcs = glob(
        [
            "*.cc",
            "*.h",
        ],
        exclude = ["*_test.cc"],
    ),
    hdrs = ["include/plait/ddp.hpp"],
    includes = ["include"],
    visibility = ["//visibility:public"],
    deps = ["//core:headers"],
)

# Not a public header. The PyTorch backend has the same need, for stock DDP's buckets.
plait_cc_library(
    name = "fork_copies",
    hdrs = ["fork_copies.h"],
    visibility = ["//pytorch/csrc:__pkg__"],
    deps = [":ddp"],
)

plait_archive(
    name = "archive",
    library = "ddp",
)

plait_api_test(
    name = "reducer_test",
    linkopts = ["-Wl,--wrap=plait_group_post,--wrap=plait_request_wait_for"],
    deps = [":ddp"],
)
