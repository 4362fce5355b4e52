// A plugin whose table has been read and checked, or a combination of plugins.
#pragma once

#include <string>
#include <vector>

#include "core/registry/options.h"
#include "plait/plugin.h"

namespace plait::core {

class Backend {
 public:
  // `path` is empty for a plugin in the program itself.
  Backend(plait_plugin_entry_function entry, std::string path);
  // `intra_host` within a host and `inter_host` between hosts. Without `inter_host` it is "auto",
  // which a group replaces with its choice.
  Backend(const Backend& intra_host, const Backend* inter_host);
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;

  const plait_plugin& plugin() const { return plugin_; }
  const std::string& name() const { return name_; }
  bool Has(uint64_t capability) const { return (plugin_.capabilities & capability) != 0; }
  bool automatic() const { return inter_host_ == nullptr; }
  // Null if the plugin provides no device memory.
  const plait_memory_provider* provider() const { return provider_; }
  // Null for a single plugin.
  const Backend* intra_host() const { return intra_host_; }
  // The plugin that reaches every rank.
  const Backend& inter_host() const { return *inter_host_; }

  Options DefaultOptions() const { return {name_, options_}; }
  plait_backend_info Describe() const;
  // Throws if the backend cannot run here.
  void Probe() const;

 private:
  void ReadTable(const plait_plugin* table);
  void ListOptions();
  void Validate() const;
  bool RunsNatively(plait_kind kind) const;

  std::string path_;
  std::string name_;
  const Backend* intra_host_ = nullptr;
  const Backend* inter_host_ = this;
  plait_plugin plugin_{};
  const plait_memory_provider* provider_ = nullptr;
  std::vector<plait_option> options_;
  std::vector<const plait_option*> option_pointers_;
};

}  // namespace plait::core
