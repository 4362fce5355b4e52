// An array's element type, in terms of plait_type.
#pragma once

#include <cstdint>
#include <string>

#include "plait/plait.h"
#include "python/csrc/dlpack.h"

namespace plait::python {

struct Element {
  // These throw for a type that cannot be sent to another process.
  static Element FromFormat(const char* format, uint64_t bytes);
  static Element FromDlpack(dlpack::DataType type);

  bool operator==(const Element&) const = default;
  bool opaque() const { return type == PLAIT_BYTE; }
  bool complex() const { return !opaque() && parts == 2; }
  std::string name() const;

  // A complex number is two floats. What has no plait_type, such as a record, is so many bytes.
  plait_type type = PLAIT_BYTE;
  uint64_t parts = 1;
  uint64_t bytes = 1;
  std::string format{};  // Tells opaque types apart.
};

}  // namespace plait::python
