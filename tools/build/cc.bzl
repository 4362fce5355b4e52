"""The C and C++ rules, with Plait's language versions and warnings."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load(":plugin.bzl", "plugin_attributes")

# g++ takes a source that is included into a joined unit for a header.
_CXX = ["-std=c++20", "-Wno-subobject-linkage", "-Wno-unknown-warning-option"]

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

# Link-time optimization inlines across the sources and targets of libplait.so and of each plugin.
# The objects are fat, so that tests link them at no extra cost. Clang 16 cannot make such objects.
# The static libraries that are installed stay plain, since another compiler may link them.
_LTO_DIRECTORIES = ["core", "plugins"]
_LTO_COPTS = ["-flto", "-ffat-lto-objects"]

# A command-line switch, without a dependency on Skylib.
bool_flag = rule(implementation = lambda ctx: [], build_setting = config.bool(flag = True))

def _with_lto(flags):
    return select({Label("//tools/build:lto"): flags, "//conditions:default": []})

def _joined_source_impl(ctx):
    ctx.actions.write(ctx.outputs.out, "".join(['#include "%s"\n' % path for path in ctx.attr.paths]))

_joined_source = rule(
    implementation = _joined_source_impl,
    attrs = {"out": attr.output(), "paths": attr.string_list()},
)

def _join(name, srcs, deps, unit):
    """Returns srcs and deps with the C++ sources as one translation unit, unless that is turned off.

    Most of a small file's time goes to the standard headers, so this more than halves a cold build.
    `unit` is a source that includes the others. By default one is generated.
    """
    srcs = [source for source in srcs if source != unit]
    parts = [source for source in srcs if str(source).endswith(".cc")]
    if len(parts) < 2:
        return srcs, deps
    joined = name + ".joined"
    if not unit:
        _joined_source(name = joined + ".source", out = joined + ".cc", paths = [native.package_name() + "/" + part for part in parts])
    cc_library(name = joined, textual_hdrs = parts, visibility = ["//visibility:private"])
    others = [source for source in srcs if source not in parts]
    apart = Label("//tools/build:sources_apart")
    return (
        select({apart: srcs, "//conditions:default": others + [unit or joined + ".cc"]}),
        deps + select({apart: [], "//conditions:default": [joined]}),
    )

def _define(rule, name, srcs = [], deps = [], copts = [], linkopts = [], features = [], unit = None, **kwargs):
    is_c = any([str(source).endswith(".c") for source in srcs])
    copts = (["-std=c99", "-pedantic"] if is_c else _CXX) + _WARNINGS + copts
    if is_c:
        # Bazel would parse its headers as C++.
        features = features + ["-parse_headers"]
    wants_lto = native.package_name().split("/")[0] in _LTO_DIRECTORIES
    if wants_lto and rule == cc_library:
        copts = _with_lto(_LTO_COPTS) + copts
    elif wants_lto and kwargs.get("linkshared"):
        copts = _with_lto(_LTO_COPTS) + copts

        # lld, which Bazel prefers, cannot run GCC's optimizer, and GNU ld has no --start-lib.
        linkopts = linkopts + _with_lto(["-flto", "-flto-partition=one", "-fuse-ld=bfd"])
        features = features + ["-supports_start_end_lib"]
    elif rule != cc_library:
        linkopts = linkopts + _with_lto(["-fno-lto"])
    srcs, deps = _join(name, srcs, deps, unit)
    rule(name = name, srcs = srcs, deps = deps, copts = copts, linkopts = linkopts, features = features, **kwargs)

def plait_cc_library(name, **kwargs):
    _define(cc_library, name, linkstatic = True, **kwargs)

def plait_component(name, exclude = [], **kwargs):
    """A library of the package's C++ files, except tests, their helpers (test_*) and `exclude`."""
    exclude = exclude + ["*_test.cc", "test_*"]
    plait_cc_library(name, srcs = native.glob(["*.cc"], exclude), hdrs = native.glob(["*.h"], exclude), **kwargs)

def plait_cc_binary(name, **kwargs):
    _define(cc_binary, name, **kwargs)

def plait_installed_binary(name, library_directory, linkopts = [], additional_linker_inputs = [], **kwargs):
    """A program that looks for libplait.so there, relative to itself, and not in Bazel's tree."""
    core = Label("//core:libplait.so")
    plait_cc_binary(
        name = name,
        additional_linker_inputs = additional_linker_inputs + [core],
        linkopts = linkopts + ["$(location %s)" % core, "-Wl,-rpath,$$ORIGIN/" + library_directory],
        **kwargs
    )

def plait_cc_test(name, size = "small", copts = [], **kwargs):
    # Most tests take longer to compile than to run, and -O1 takes a quarter less than -O2.
    _define(cc_test, name, size = size, copts = ["-O1"] + TEST_COPTS + copts, linkstatic = True, **kwargs)

def plait_unit_test(name, deps, **kwargs):
    """A GoogleTest program, from NAME.cc."""
    plait_cc_test(name, srcs = [name + ".cc"], deps = deps + ["//third_party:gtest_main"], **kwargs)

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
