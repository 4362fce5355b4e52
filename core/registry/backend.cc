#include "core/registry/backend.h"

#include <utility>

#include "core/abi/sized.h"
#include "core/registry/host.h"
#include "core/transport/open_transport.h"

namespace plait::core {

Backend::Backend(plait_plugin_entry_function entry, std::string path) : path_(std::move(path)) {
  // reduce_kernel allocates on its first call. Make that call here, where it may still throw.
  kHost.reduce_kernel(PLAIT_FLOAT32, PLAIT_SUM);
  try {
    const plait_plugin* table = nullptr;
    CallPlugin("it refused to load: ", [&] {
      table = entry(&kHost);
      return table != nullptr ? PLAIT_OK : PLAIT_ERROR_UNAVAILABLE;
    });
    ReadTable(table);
    Validate();
  } catch (const Error& error) {
    Fail(PLAIT_ERROR_UNAVAILABLE, "cannot use the plugin",
         path_.empty() ? "" : Cat(" ", Quote(path_)), ": ", error.what());
  }
}

Backend::Backend(const Backend& intra_host, const Backend* inter_host)
    : path_(inter_host != nullptr ? inter_host->path_ : intra_host.path_),
      name_(inter_host != nullptr ? Cat(intra_host.name_, "+", inter_host->name_) : "auto"),
      intra_host_(&intra_host),
      inter_host_(inter_host),
      plugin_(inter_host != nullptr ? inter_host->plugin_ : intra_host.plugin_) {
  // The core checks and builds the collectives, whatever the parts can do alone.
  plugin_.capabilities &= ~PLAIT_CAPABILITY_SELF_CHECKING;
  plugin_.capabilities |=
      PLAIT_CAPABILITY_NAN_WINS | PLAIT_CAPABILITY_REPRODUCIBLE | PLAIT_CAPABILITY_SUBNORMALS;
  plugin_.supports = nullptr;
  for (const Backend* part : {&intra_host, inter_host}) {
    if (part == nullptr) continue;
    const auto own = std::span(part->options_).first(part->options_.size() - CoreOptions().size());
    options_.insert(options_.end(), own.begin(), own.end());
  }
  ListOptions();
  DefaultOptions();  // Throws if both have an option of one name.
}

void Backend::ReadTable(const plait_plugin* table) {
  if (table->abi_major != PLAIT_ABI_MAJOR) {
    Fail(PLAIT_ERROR_UNAVAILABLE, "it was built for ABI ", table->abi_major, ".", table->abi_minor,
         ", but this Plait has ABI ", PLAIT_ABI_MAJOR, ".", PLAIT_ABI_MINOR,
         "; rebuild it against this Plait's headers");
  }
  plugin_ = ReadSized(table, "plait_plugin", UnknownFields::kIgnore);
  name_ = OrEmpty(plugin_.name);
  if (plugin_.version == nullptr) plugin_.version = "";
  if (plugin_.extension != nullptr) {
    provider_ = static_cast<const plait_memory_provider*>(
        plugin_.extension(PLAIT_MEMORY_PROVIDER_EXTENSION));
  }
  for (const plait_option* const* at = plugin_.options; at != nullptr && *at != nullptr; ++at) {
    plait_option option = ReadSized(*at, "plait_option", UnknownFields::kIgnore);
    option.struct_size = sizeof(plait_option);
    NotNull(option.name, "an option's name");
    if (option.default_value == nullptr) option.default_value = "";
    if (option.help == nullptr) option.help = "";
    options_.push_back(option);
  }
  ListOptions();
}

void Backend::ListOptions() {
  options_.insert(options_.end(), CoreOptions().begin(), CoreOptions().end());
  for (const plait_option& option : options_) option_pointers_.push_back(&option);
  option_pointers_.push_back(nullptr);
}

void Backend::Validate() const {
  if (name_.empty() || name_ == "auto" ||
      name_.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_") != std::string::npos) {
    Fail(PLAIT_ERROR_INVALID, "its name is ", Quote(name_),
         "; use lower-case letters, digits and underscores, and not \"auto\"");
  }
  NotNull(plugin_.open, "its open function");
  NotNull(plugin_.close, "its close function");
  NotNull(plugin_.post, "its post function");
  NotNull(plugin_.progress, "its progress function");
  NotNull(plugin_.abort, "its abort function");
  if (Has(PLAIT_CAPABILITY_PEER_ISOLATION)) {
    NotNull(plugin_.fail_peer, "it declares peer_isolation, but its fail_peer function");
  }
  if (Has(PLAIT_CAPABILITY_PEER_ISOLATION | PLAIT_CAPABILITY_ANY_SOURCE) &&
      !Has(PLAIT_CAPABILITY_TAGGED)) {
    Fail(PLAIT_ERROR_INVALID,
         "any_source and peer_isolation need tagged, which it does not declare");
  }
  if (Has(PLAIT_CAPABILITY_SELF_CHECKING) && !RunsNatively(PLAIT_BARRIER)) {
    Fail(PLAIT_ERROR_INVALID, "it declares self_checking, but does not support the barrier");
  }
  if (Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    NotNull(provider_, "it declares on_device, but its memory provider");
    if (Has(PLAIT_CAPABILITY_PEER_ISOLATION | PLAIT_CAPABILITY_SELF_CHECKING) ||
        (plugin_.needs & PLAIT_NEEDS_IDLE_PROGRESS) != 0) {
      Fail(PLAIT_ERROR_INVALID,
           "on_device does not go with peer_isolation, self_checking or idle progress");
    }
  }
  if (Has(PLAIT_CAPABILITY_CAPTURE | PLAIT_CAPABILITY_COALESCING) &&
      !Has(PLAIT_CAPABILITY_ON_DEVICE)) {
    Fail(PLAIT_ERROR_INVALID, "capture and coalescing need on_device, which it does not declare");
  }
  if (Has(PLAIT_CAPABILITY_CAPTURE)) {
    const auto provider = ReadSized(provider_, "plait_memory_provider", UnknownFields::kIgnore);
    NotNull(provider.stream_capture, "it declares capture, but its provider's stream_capture");
    NotNull(provider.capture_watch, "it declares capture, but its provider's capture_watch");
    NotNull(provider.allocate_host, "it declares capture, but its provider's allocate_host");
  }
  if ((plugin_.needs & ~(PLAIT_NEEDS_IDLE_PROGRESS | PLAIT_NEEDS_CONFIRMATION)) != 0) {
    Fail(PLAIT_ERROR_INVALID, "it needs something that this Plait lacks; install a newer Plait");
  }
  DefaultOptions();  // Throws if a name is taken or a default is malformed.
}

bool Backend::RunsNatively(plait_kind kind) const {
  if (kKinds[kind].point_to_point()) return true;
  if (plugin_.supports == nullptr) return false;
  plait_task task{.struct_size = sizeof(plait_task), .kind = kind, .scale = 1, .element_bytes = 1};
  if (Has(PLAIT_CAPABILITY_ON_DEVICE)) task.provider = provider_;
  const OpenTransport in_general = OpenTransport::Of(plugin_, nullptr);
  if (kind == PLAIT_BARRIER) return in_general.Supports(task);
  const int reductions = kKinds[kind].reduces ? std::ssize(kReductions) : 1;
  for (task.type = 0; core::Has(kTypes, task.type); ++task.type) {
    task.element_bytes = kTypes[task.type].bytes;
    for (task.reduction = 0; task.reduction < reductions; ++task.reduction) {
      const bool valid = !kKinds[kind].reduces || Applies(task.reduction, task.type);
      // A plugin may take only the small calls, or only the large ones.
      for (task.count = 1; valid && task.count <= uint64_t{1} << 32; task.count *= 4) {
        if (in_general.Supports(task)) return true;
      }
    }
  }
  return false;
}

plait_backend_info Backend::Describe() const {
  plait_backend_info info{.wire_version = plugin_.wire_version,
                          .name = name_.c_str(),
                          .version = plugin_.version,
                          .path = path_.c_str(),
                          .capabilities = plugin_.capabilities,
                          .options = option_pointers_.data(),
                          .abi_major = plugin_.abi_major,
                          .abi_minor = plugin_.abi_minor};
  for (plait_kind kind = 1; core::Has(kKinds, kind); ++kind) {  // 0 is no kind.
    if (RunsNatively(kind)) info.native_kinds |= uint64_t{1} << kind;
  }
  return info;
}

void Backend::Probe() const {
  if (intra_host_ != nullptr && !automatic()) intra_host_->Probe();
  if (plugin_.probe == nullptr) return;
  CallPlugin(Cat("the backend ", name_, " cannot run here: "), [&] {
    const plait_status status = plugin_.probe();
    return status == PLAIT_OK || status == PLAIT_ERROR_LIMIT ? status : PLAIT_ERROR_UNAVAILABLE;
  });
}

}  // namespace plait::core
