// The functions of plait.h that need no handle.
#include "core/abi/guard.h"
#include "core/abi/sized.h"
#include "core/memory/heap.h"
#include "core/operation/traits.h"
#include "core/os/clock.h"
#include "core/registry/registry.h"
#include "core/threads/parallel.h"

using namespace plait::core;

const char* plait_version(void) { return "0.1.0"; }

uint64_t plait_deadline_ns(uint64_t timeout_ms) {
  const Time end = timeout_ms == 0 ? Clock::now() : After(timeout_ms);
  return end.time_since_epoch().count();
}

const char* plait_error_message(void) { return LastError().c_str(); }

const char* plait_name_format(plait_vocabulary vocabulary, int32_t value) {
  const char* name = nullptr;
  Guard([&] { name = FormatName(vocabulary, value); });
  return name;
}

plait_status plait_name_parse(plait_vocabulary vocabulary, const char* name, int32_t* value) {
  return Guard([&] { *NotNull(value, "value") = ParseName(vocabulary, NotNull(name, "name")); });
}

plait_status plait_size_parse(const char* text, uint64_t* bytes) {
  return Guard([&] { *NotNull(bytes, "bytes") = ParseSize(NotNull(text, "text")); });
}

uint64_t plait_type_size(plait_type type) { return Has(kTypes, type) ? kTypes[type].bytes : 0; }

plait_status plait_alloc(uint64_t bytes, void** memory) {
  return Guard([&] {
    NotNull(memory, "memory");
    *memory = HeapAllocate(bytes);
  });
}

plait_status plait_free(void* memory) {
  return Guard([&] { HeapFree(memory); });
}

plait_status plait_set_thread_pool(const plait_thread_pool* pool) {
  return Guard([&] {
    if (pool != nullptr) {
      const plait_thread_pool known = ReadSized(pool, "plait_thread_pool");
      if (known.reserved != 0) Fail(PLAIT_ERROR_INVALID, "reserved is set; leave it zero");
      if (known.size == nullptr || known.run == nullptr) {
        Fail(PLAIT_ERROR_INVALID, "the plait_thread_pool lacks `size` or `run`; give both");
      }
    }
    SetThreadPool(pool);
  });
}

plait_status plait_backend_list(plait_sink sink, void* context) {
  return Guard([&] {
    NotNull(sink, "sink");
    for (const std::string& name : ListBackends()) sink(context, name.data(), name.size());
  });
}

plait_status plait_backend_describe(const char* backend, plait_backend_info* info) {
  return Guard([&] {
    CheckSized(info, "plait_backend_info");
    WriteSized(LoadBackend(NotNull(backend, "backend")).Describe(), info);
  });
}

plait_status plait_backend_probe(const char* backend) {
  return Guard([&] { LoadBackend(NotNull(backend, "backend")).Probe(); });
}

plait_status plait_backend_extension(const char* backend, const char* name, const void** table) {
  return Guard([&] {
    const plait_plugin& plugin = LoadBackend(NotNull(backend, "backend")).plugin();
    NotNull(name, "name");
    const void* found = plugin.extension != nullptr ? plugin.extension(name) : nullptr;
    if (found == nullptr) {
      Fail(PLAIT_ERROR_NOT_FOUND, "the backend ", plugin.name, " has no extension ", Quote(name));
    }
    *NotNull(table, "table") = found;
  });
}

plait_status plait_backend_register(plait_plugin_entry_function entry) {
  return Guard([&] { RegisterBackend(NotNull(entry, "entry")); });
}
