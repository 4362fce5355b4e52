// What a DLPack capsule points to, in major version 1 and before there were versions.
#pragma once

#include <cstdint>

namespace plait::python::dlpack {

enum class Device : int32_t {
  kCpu = 1,
  kCuda = 2,
  kCudaHost = 3,
  kRocmHost = 11,
  kCudaManaged = 13
};

enum class Code : uint8_t {
  kInt = 0,
  kUInt = 1,
  kFloat = 2,
  kHandle = 3,
  kBfloat = 4,
  kComplex = 5,
  kBool = 6,
  kFloat8E4M3 = 10,  // With no infinity, as the Open Compute Project has it.
  kFloat8E5M2 = 12
};

struct DataType {
  Code code;
  uint8_t bits;
  uint16_t lanes;
};

// A capsule named "dltensor" points to a struct that begins with this one.
struct Tensor {
  void* data;
  Device device;
  int32_t device_id;
  int32_t ndim;
  DataType type;
  int64_t* shape;
  int64_t* strides;  // In elements. Null means C order.
  uint64_t byte_offset;
};

// In a capsule named "dltensor_versioned".
struct VersionedTensor {
  uint32_t major;
  uint32_t minor;
  void* manager;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

constexpr uint64_t kReadOnly = 1;
constexpr uint64_t kIsCopied = 2;

}  // namespace plait::python::dlpack
