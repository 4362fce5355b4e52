"""The conformance suite as a test target."""

load("//tools/build:script.bzl", "script_test")

def conformance_test(name, plugin, args = [], level = "smoke", size = "medium", under_shm = False, rpc_tests = -1, data = [], backend = None, **kwargs):
    """Runs the suite on a plugin's shared object.

    Args:
      name: The test's.
      plugin: The shared object.
      args: For `plait conform`.
      level: As --level.
      size: The test's.
      under_shm: Whether to test it as shm+NAME.
      rpc_tests: If set, how many of the tests of RPC and contexts must run, and not be skipped.
      data: Further files.
      backend: A name to test in place of the plugin's path, such as auto.
      **kwargs: For the test rule.
    """
    suite = Label(":suite_alone")
    shorter = select({
        Label("//tools/build:under_sanitizer"): ["--level=smoke", "--ranks=2,3"],
        "//conditions:default": [],
    })
    script_test(
        name = name,
        size = size,
        script = Label(":conformance_test.sh"),
        args = [str(rpc_tests), "$(rootpath %s)" % suite, backend or "%s$(rootpath %s)" % ("shm+" if under_shm else "", plugin), "--level=" + level] + args + shorter,
        data = data + [suite, plugin],
        **kwargs
    )
