"""Plugins whose library a machine may lack."""

load("//tools/build:cc.bzl", "plait_cc_plugin")

def optional_plugin(name, missing, visibility, file = None, **kwargs):
    """As plait_cc_plugin. If `missing` gives a reason, the plugin does nothing but report that."""
    if missing:
        kwargs = {
            "copts": ["'-DPLAIT_MISSING=\"%s\"'" % missing],
            "srcs": [Label("//plugins/boundary:missing.cc")],
        }
    plait_cc_plugin(name = name, file = file, visibility = visibility, **kwargs)
