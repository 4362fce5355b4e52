# What `plait new` copies. p2p's one source is plugins/example/example.c.

package(default_visibility = ["//tools:all_but_testing"])

filegroup(
    name = "every",
    srcs = glob(["every/*"]) + ["//tools/build:plugin.lds"],
)

filegroup(
    name = "ccl",
    srcs = glob(["ccl/*"]),
)
