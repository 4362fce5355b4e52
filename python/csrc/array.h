// A Python object's memory, through the buffer protocol or DLPack, as one block in C order.
//
// An array in any other layout is staged through a copy. So ranks agree on which element is which,
// whatever their layouts.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <vector>

#include "python/csrc/element.h"
#include "python/csrc/interpreter.h"

namespace plait::python {

class Array {
 public:
  // The memory stays where it is for as long as this lives.
  explicit Array(PyObject* object);

  // Throws unless results can be stored in it.
  void RequireWritable() const;
  // Stages a read-only array, so that data() may be written.
  void StageIfReadOnly();

  // These copy to and from a staged array's data(), and need no GIL.
  void CopyIn() const {
    if (staged()) Copy(/*out=*/false, 0, memory_, staging_.get());
  }
  void CopyOut() const {
    if (staged()) Copy(/*out=*/true, 0, memory_, staging_.get());
  }

  void* data() const { return staged() ? staging_.get() : memory_; }
  bool staged() const { return staging_ != nullptr; }
  uint64_t size() const { return size_; }
  const Element& element() const { return element_; }
  std::optional<int32_t> cuda_device() const { return cuda_device_; }

 private:
  struct Axis {
    int64_t length;
    int64_t stride;  // In bytes.
  };
  struct Buffer : Py_buffer {
    Buffer() { obj = nullptr; }
    Buffer(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(this); }
  };

  bool TryBufferProtocol(PyObject* object);
  void ReadDlpack(PyObject* object);
  template <typename Integer>
  void ReadLayout(int ndim, const Integer* shape, const Integer* strides, int64_t stride_bytes);
  void Stage();
  std::byte* Copy(bool out, size_t axis, std::byte* strided, std::byte* packed) const;

  Buffer buffer_;
  Ref capsule_;
  std::byte* memory_ = nullptr;
  Element element_;
  uint64_t size_ = 1;
  bool read_only_ = false;
  std::optional<int32_t> cuda_device_;
  // A staged array is runs of so many adjacent bytes, along these axes.
  uint64_t run_bytes_ = 0;
  std::vector<Axis> axes_;
  std::unique_ptr<std::byte[]> staging_;
};

}  // namespace plait::python
