#include "python/csrc/array.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace plait::python {

Array::Array(PyObject* object) {
  if (!TryBufferProtocol(object)) ReadDlpack(object);
}

bool Array::TryBufferProtocol(PyObject* object) {
  if (PyObject_CheckBuffer(object) == 0) return false;
  if (PyObject_GetBuffer(object, &buffer_, kFormatAndStrides) != 0) {
    // CuPy's and JAX's arrays refuse when they are on a device.
    if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw PythonError();
    PyErr_Clear();
    buffer_.obj = nullptr;
    return false;
  }
  memory_ = static_cast<std::byte*>(buffer_.buf);
  read_only_ = buffer_.readonly != 0;
  element_ = Element::FromFormat(buffer_.format, buffer_.itemsize);
  if (element_.opaque()) {
    CallPython("plait._arrays", "require_whole_records", Own(PyTuple_Pack(1, object)));
  }
  ReadLayout(buffer_.ndim, buffer_.shape, buffer_.strides, 1);
  return true;
}

// The capsule is left unconsumed, so its own destructor releases the tensor.
void Array::ReadDlpack(PyObject* object) {
  const bool is_capsule = PyCapsule_CheckExact(object);
  capsule_ = is_capsule ? Share(object)
                        : CallPython("plait._arrays", "to_capsule", Own(PyTuple_Pack(1, object)));
  const auto open = [&](const char* name) {
    PyObject* const capsule = capsule_.get();
    return PyCapsule_IsValid(capsule, name) != 0 ? PyCapsule_GetPointer(capsule, name) : nullptr;
  };
  const auto* tensor = static_cast<const dlpack::Tensor*>(open("dltensor"));
  if (const auto* versioned = static_cast<dlpack::VersionedTensor*>(open("dltensor_versioned"))) {
    if (versioned->major != 1) {
      Fail<PLAIT_ERROR_UNSUPPORTED>("the capsule is of DLPack ", versioned->major, ", not 1");
    }
    read_only_ = (versioned->flags & (dlpack::kReadOnly | dlpack::kIsCopied)) != 0;
    tensor = &versioned->tensor;
  }
  if (tensor == nullptr) Fail("the capsule is not DLPack's, or has been consumed; pass the array");

  using enum dlpack::Device;
  if (tensor->device == kCuda || tensor->device == kCudaManaged) {
    if (is_capsule) Fail("a capsule does not say when its CUDA memory is ready; pass the array");
    cuda_device_ = tensor->device_id;
  } else if (tensor->device != kCpu && tensor->device != kCudaHost && tensor->device != kRocmHost) {
    Fail<PLAIT_ERROR_UNSUPPORTED>("the array is on DLPack's device type ",
                                  static_cast<int>(tensor->device),
                                  ", which is neither the host nor CUDA; copy it to the host");
  }
  memory_ = static_cast<std::byte*>(tensor->data) + tensor->byte_offset;
  element_ = Element::FromDlpack(tensor->type);
  ReadLayout(tensor->ndim, tensor->shape, tensor->strides, element_.bytes);
}

template <typename Integer>
void Array::ReadLayout(int ndim, const Integer* shape, const Integer* strides,
                       int64_t stride_bytes) {
  for (int axis = 0; axis < ndim; ++axis) size_ *= shape[axis];
  run_bytes_ = size_ * element_.bytes;
  if (strides == nullptr || run_bytes_ == 0) return;
  int64_t run = element_.bytes;
  for (; ndim > 0 && (shape[ndim - 1] == 1 || strides[ndim - 1] * stride_bytes == run); --ndim) {
    run *= shape[ndim - 1];
  }
  if (ndim == 0) return;
  if (cuda_device_) Fail("the CUDA array is not contiguous in C order; pass a copy that is");
  run_bytes_ = run;
  for (int axis = 0; axis < ndim; ++axis) {
    if (shape[axis] != 1) axes_.push_back({shape[axis], strides[axis] * stride_bytes});
  }
  Stage();
}

void Array::Stage() {
  staging_ = std::make_unique_for_overwrite<std::byte[]>(size_ * element_.bytes);
}

void Array::StageIfReadOnly() {
  if (!read_only_ || staged() || run_bytes_ == 0) return;
  cuda_device_ ? RequireWritable() : Stage();
}

void Array::RequireWritable() const {
  if (read_only_) Fail("the array for the result is read-only; pass one that is writable");
  if (axes_.empty()) return;
  // Each axis must step over all that the finer ones cover, as in any slice or transposition.
  std::vector<Axis> axes = axes_;
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  int64_t covered = run_bytes_;
  for (const auto [length, stride] : axes) {
    if (std::abs(stride) < covered) {
      Fail("elements of the array for the result may share memory; pass a copy");
    }
    covered += (length - 1) * std::abs(stride);
  }
}

// Returns the end of what it used of `packed`.
std::byte* Array::Copy(bool out, size_t axis, std::byte* strided, std::byte* packed) const {
  const auto [length, stride] = axis < axes_.size() ? axes_[axis] : Axis{1, 0};
  if (axis + 1 < axes_.size()) {
    for (int64_t i = 0; i < length; ++i) packed = Copy(out, axis + 1, strided + i * stride, packed);
    return packed;
  }
  const auto copy_runs = [&](auto bytes) {
    for (int64_t i = 0; i < length; ++i, packed += bytes) {
      std::byte* const run = strided + i * stride;
      out ? std::memcpy(run, packed, bytes) : std::memcpy(packed, run, bytes);
    }
    return packed;
  };
  // With a constant size, memcpy is one instruction.
  if (run_bytes_ == 4) return copy_runs(std::integral_constant<size_t, 4>());
  if (run_bytes_ == 8) return copy_runs(std::integral_constant<size_t, 8>());
  return copy_runs(run_bytes_);
}

}  // namespace plait::python
