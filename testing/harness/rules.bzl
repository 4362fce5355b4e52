"""Tests that use the public API, or an installed tree."""

load("//tools/build:cc.bzl", "plait_cc_test")
load("//tools/build:script.bzl", "script_test")

def plait_api_test(name, srcs = None, deps = [], data = [], engines = [], env = {}, **kwargs):
    """A GoogleTest program, from NAME.cc, that can load shm, example, faulty and `engines` by name."""
    plait_cc_test(
        name = name,
        srcs = srcs or [name + ".cc"],
        data = data + [
            "//plugins/example:libplait_example.so",
            "//plugins/shm:libplait_shm.so",
            "//testing/plugins:libplait_faulty.so",
        ] + ["//plugins/{0}:libplait_{0}.so".format(engine) for engine in engines],
        env = env | {"PLAIT_PLUGIN_PATH": "plugins/example:plugins/gloo:plugins/nccl:plugins/shm:plugins/ucx:testing/devices:testing/plugins"},
        deps = deps + ["//testing/harness", "//third_party:gtest_main"],
        **kwargs
    )

def plait_shell_test(name, script = None, data = [], size = "small", tree = "//testing/harness:sdk", env = {}, **kwargs):
    """A script, by default NAME.sh, that has testing/harness/shell.sh and an installed tree.

    A test that runs the CLI gives `tree = "//tools:plait"`, and so cannot be in testing/.
    """
    script_test(
        name = name,
        size = size,
        script = script or name + ".sh",
        data = data + ["//testing/harness:shell.sh", tree],
        env = env | {"PLAIT_TREE": tree[2:].replace(":", "/") + ".tree"},
        **kwargs
    )

def unless_missing(name, rule, missing, **kwargs):
    """Defines a test that needs an optional library.

    Args:
      name: The test's.
      rule: Defines it.
      missing: Empty, or why the library is missing. Then the test only reports its skip.
      **kwargs: For `rule`.
    """
    if not missing:
        rule(name = name, **kwargs)
        return

    script_test(
        name = name,
        size = "small",
        script = "//testing/harness:skipped.sh",
        data = ["//testing/harness:shell.sh"],
        env = {"REASON": missing},
    )
