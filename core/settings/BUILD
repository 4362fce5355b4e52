load("//tools/build:cc.bzl", "plait_cc_library")

package(default_visibility = ["//core:__subpackages__"])

plait_cc_library(
    name = "settings",
    hdrs = ["settings.h"],
)
