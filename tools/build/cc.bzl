"""The C and C++ rules, with Plait's language versions and warnings."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":joined.bzl", "joined_source")
load(":plugin.bzl", "plugin_attributes")

_WARNINGS = [
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-fvisibility=hidden",
] + select({
    Label("//tools/build:warnings_are_errors"): ["-Werror"],
    "//conditions:default": [],
})

# For code written with GoogleTest, whose macros end in an `else` and are slow to instrument.
TEST_COPTS = ["-Wno-dangling-else"] + select({
    Label("//tools/build:under_sanitizer"): ["-O0", "-U_FORTIFY_SOURCE"],
    "//conditions:default": [],
})

def _define(rule, name, srcs = [], deps = [], copts = [], **kwargs):
    is_c = any([str(source).endswith(".c") for source in srcs])
    language = ["-std=c99", "-pedantic"] if is_c else ["-std=c++20"]
    parts = [source for source in srcs if str(source).endswith(".cc")]
    if len(parts) > 1:
        joined = name + ".joined"
        paths = [native.package_name() + "/" + part for part in parts]
        joined_source(name = joined + ".source", out = joined + ".cc", paths = paths)
        cc_library(name = joined, textual_hdrs = parts, visibility = ["//visibility:private"])
        srcs = [source for source in srcs if source not in parts] + [joined + ".cc"]
        deps = deps + [joined]

        # g++ takes an included source for a header.
        language += ["-Wno-subobject-linkage", "-Wno-unknown-warning-option"]
    rule(name = name, srcs = srcs, deps = deps, copts = language + _WARNINGS + copts, **kwargs)

def plait_cc_library(name, **kwargs):
    _define(cc_library, name, linkstatic = True, **kwargs)

def plait_cc_binary(name, **kwargs):
    _define(cc_binary, name, **kwargs)

def plait_installed_binary(name, library_directory, linkopts = [], **kwargs):
    """A program that looks for libplait.so there, relative to itself, and not in Bazel's tree."""
    core = Label("//core:libplait.so")
    plait_cc_binary(
        name = name,
        additional_linker_inputs = [core],
        linkopts = linkopts + ["$(location %s)" % core, "-Wl,-rpath,$$ORIGIN/" + library_directory],
        **kwargs
    )

def plait_cc_test(name, size = "small", copts = [], **kwargs):
    _define(cc_test, name, size = size, copts = TEST_COPTS + copts, linkstatic = True, **kwargs)

def plait_cc_plugin(name, file = None, **kwargs):
    """Builds libplait_NAME.so, or `file`."""
    plait_cc_binary(name = file or "libplait_%s.so" % name, **plugin_attributes(**kwargs))

def plait_archive(name, library):
    """libplait_LIBRARY.a, for installing."""
    native.genrule(
        name = name,
        srcs = [library],
        outs = ["libplait_%s.a" % library],
        cmd = "cp $$(printf '%s\\n' $(SRCS) | grep -m 1 '\\.a$$') $@",
    )
