/* The example without peer isolation, for the core's paths in which one failure ends everything. */
#include <stddef.h>

#include "plait/plugin.h"

const plait_plugin* example_plugin_entry(const plait_host* host);

const plait_plugin* plait_plugin_entry(const plait_host* host) {
  static plait_plugin plugin;
  plugin = *example_plugin_entry(host);
  plugin.name = "unisolated";
  plugin.capabilities &= ~PLAIT_CAPABILITY_PEER_ISOLATION;
  plugin.fail_peer = NULL;
  return &plugin;
}
