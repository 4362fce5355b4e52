load(":cc.bzl", "bool_flag")

package(default_visibility = ["//visibility:public"])

# On in Plait's own checkout, off for workspaces that depend on it.
bool_flag(
    name = "strict_warnings",
    build_setting_default = False,
)

bool_flag(
    name = "sanitized",
    build_setting_default = False,
)

bool_flag(
    name = "joined",
    build_setting_default = True,
)

config_setting(
    name = "sources_apart",
    flag_values = {":joined": "false"},
)

config_setting(
    name = "lto",
    flag_values = {
        ":sanitized": "false",
        "@bazel_tools//tools/cpp:compiler": "gcc",
    },
    values = {"compilation_mode": "opt"},
)

config_setting(
    name = "under_sanitizer",
    flag_values = {":sanitized": "true"},
)

config_setting(
    name = "warnings_are_errors",
    flag_values = {":strict_warnings": "true"},
)

config_setting(
    name = "x86_64",
    constraint_values = ["@platforms//cpu:x86_64"],
)

config_setting(
    name = "gcc_on_x86_64",
    constraint_values = ["@platforms//cpu:x86_64"],
    flag_values = {"@bazel_tools//tools/cpp:compiler": "gcc"},
)

exports_files(["plugin.lds"])

[filegroup(
    name = name,
    srcs = glob(["packaging/*." + extension]),
    visibility = ["//tools:all_but_testing"],
) for name, extension in {
    "cmake": "cmake",
    "pkgconfig": "pc",
}.items()]

exports_files(
    [
        "install.sh",
        "portable.sh",
        "setup.sh",
        "wheel.sh",
    ],
    visibility = ["//tools:__subpackages__"],
)
