"""The macros for workspaces that depend on Plait. See docs/installing.md."""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library")
load("//testing/conformance:rules.bzl", "conformance_test")
load("//tools/build:plugin.bzl", "core_with_plugins", "plugin_attributes")

def plait_plugin(name, **kwargs):
    """Builds libplait_NAME.so. The target NAME stands for that file.

    Args:
      name: The backend's.
      **kwargs: For cc_binary.
    """
    file = "libplait_%s.so" % name
    cc_binary(name = file, **plugin_attributes(**kwargs))
    common = {key: kwargs[key] for key in ["tags", "testonly", "visibility"] if key in kwargs}
    native.alias(name = name, actual = file, **common)

def plait_conformance_test(name, plugin, args = [], **kwargs):
    """Runs the conformance suite on a plugin.

    Args:
      name: The test's.
      plugin: The shared object.
      args: Flags for `plait conform`.
      **kwargs: `data`, `env`, and what any test takes.
    """
    conformance_test(name = name, plugin = plugin, args = args, level = "quick", **kwargs)

def plait_runtime(name, plugins, **kwargs):
    """The C and C++ API, for a program's `deps`, with plugins that it then finds by name.

    Args:
      name: The library's.
      plugins: Shared objects, which go into the program's runfiles.
      **kwargs: For cc_library.
    """
    core = name + ".core"
    core_with_plugins(name = core, plugins = plugins, testonly = kwargs.get("testonly"))
    cc_library(name = name, srcs = [core], data = [core], textual_hdrs = [Label("//core:public_headers")], deps = [Label("//core:headers")], **kwargs)
