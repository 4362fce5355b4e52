// rpc::Tensor::form is a list of 64-bit numbers: the layout, whether it requires a gradient, and
// then
// - for a dense tensor: its conjugate and negative bits, and its geometry;
// - for a sparse one: whether it is coalesced, its sizes, and for each of its dense parts the range
//   of bytes that it has in the data, and its geometry.
// A geometry is the type, the offset in the storage, the sizes and the strides.
#include "tensor_codec.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

namespace plait::libtorch::detail {
namespace {

struct FormWriter {
  void Number(int64_t number) {
    form.append(reinterpret_cast<const char*>(&number), sizeof(number));
  }
  void List(at::IntArrayRef numbers) {
    Number(static_cast<int64_t>(numbers.size()));
    for (const int64_t number : numbers) Number(number);
  }
  void Geometry(const at::Tensor& tensor, int64_t offset) {
    Number(static_cast<int64_t>(tensor.scalar_type()));
    Number(offset);
    List(tensor.sizes());
    List(tensor.strides());
  }

  std::string form;
};

struct FormReader {
  // No number of a form is negative.
  int64_t Number() {
    int64_t number = -1;
    if (rest.size() >= sizeof(number)) std::memcpy(&number, rest.data(), sizeof(number));
    TORCH_CHECK_VALUE(number >= 0, "a tensor is not libtorch's");
    rest.remove_prefix(sizeof(number));
    return number;
  }
  at::DimVector List() {
    at::DimVector numbers;
    for (int64_t left = Number(); left != 0; --left) numbers.push_back(Number());
    return numbers;
  }

  std::string_view rest;
};

rpc::Tensor EncodeDense(const at::Tensor& tensor, FormWriter& writer) {
  // PyTorch's RPC sends the whole storage unless it has this many bytes, of which the tensor has
  // half or less. A program can see the difference, so the rule is the same here.
  constexpr size_t kLargeStorage = 8 << 10;
  at::Tensor sent = tensor._is_zerotensor() ? at::zeros(tensor.sizes(), tensor.options()) : tensor;
  const size_t stored = sent.storage().nbytes();
  const bool is_whole = stored < kLargeStorage || stored < 2 * sent.nbytes();
  if (!is_whole && !sent.is_non_overlapping_and_dense()) sent = sent.detach().clone();
  writer.Number(sent.is_conj());
  writer.Number(sent.is_neg());
  writer.Geometry(sent, is_whole ? sent.storage_offset() : 0);
  const void* const data = is_whole ? sent.storage().data() : sent.const_data_ptr();
  return {.data = {std::make_shared<c10::Storage>(sent.storage()), const_cast<void*>(data)},
          .bytes = is_whole ? stored : sent.nbytes(),
          .shares_data = is_whole};
}

bool CompressesRows(at::Layout layout) {
  return layout == at::kSparseCsr || layout == at::kSparseBsr;
}

bool IsSparse(at::Layout layout) {
  return layout == at::kSparse || CompressesRows(layout) || layout == at::kSparseCsc ||
         layout == at::kSparseBsc;
}

// The indices, and last the values.
std::vector<at::Tensor> PartsOf(const at::Tensor& sparse) {
  if (sparse.is_sparse()) return {sparse._indices(), sparse._values()};
  if (CompressesRows(sparse.layout())) {
    return {sparse.crow_indices(), sparse.col_indices(), sparse.values()};
  }
  return {sparse.ccol_indices(), sparse.row_indices(), sparse.values()};
}

rpc::Tensor EncodeSparse(const at::Tensor& tensor, FormWriter& writer) {
  constexpr size_t kAlignment = 64;
  writer.Number(tensor.is_sparse() && tensor.is_coalesced());
  writer.List(tensor.sizes());
  const auto data = std::make_shared<std::string>();
  for (const at::Tensor& each : PartsOf(tensor.detach())) {
    const at::Tensor part = each.resolve_conj().resolve_neg().contiguous();
    data->resize((data->size() + kAlignment - 1) / kAlignment * kAlignment);
    writer.Number(static_cast<int64_t>(data->size()));
    writer.Number(static_cast<int64_t>(part.nbytes()));
    writer.Geometry(part, 0);
    *data += std::string_view(static_cast<const char*>(part.const_data_ptr()), part.nbytes());
  }
  return {{data, data->data()}, data->size()};
}

// The tensor that the next geometry describes. Its storage is `bytes` of the data, from `begin`.
at::Tensor DecodeGeometry(FormReader& reader, const rpc::Tensor& sent, uint64_t begin,
                          uint64_t bytes) {
  const int64_t number = reader.Number();
  const auto type = static_cast<at::ScalarType>(number);
  TORCH_CHECK_VALUE(number < c10::NumScalarTypes && !c10::isQIntType(type),
                    "a tensor has an unknown type");
  const int64_t offset = reader.Number();
  const at::DimVector sizes = reader.List();
  const at::DimVector strides = reader.List();
  TORCH_CHECK_VALUE(
      begin <= sent.bytes && bytes <= sent.bytes - begin && sizes.size() == strides.size() &&
          at::detail::computeStorageNbytes(sizes, strides, c10::elementSize(type), offset) <= bytes,
      "a tensor's shape does not fit its data");
  // Its storage can be resized, as any other tensor's.
  const c10::DeleterFnPtr release = [](void* owner) {
    delete static_cast<std::shared_ptr<void>*>(owner);
  };
  at::Tensor tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(c10::Storage::use_byte_size_t(), bytes,
                   {static_cast<char*>(sent.data.get()) + begin,
                    new std::shared_ptr<void>(sent.data), release, at::kCPU},
                   c10::GetCPUAllocator(), true),
      c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(type));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor DecodeDense(FormReader& reader, const rpc::Tensor& sent) {
  const bool is_conj = reader.Number() != 0;
  const bool is_neg = reader.Number() != 0;
  at::Tensor tensor = DecodeGeometry(reader, sent, 0, sent.bytes);
  tensor._set_conj(is_conj);
  tensor._set_neg(is_neg);
  return tensor;
}

// Checks only the bounds. libtorch's own check also wants the indices sorted, which the results of
// its operators need not be.
void CheckCompressedIndices(const at::Tensor& tensor, const at::Tensor& compressed,
                            const at::Tensor& plain, const at::Tensor& values) {
  const int64_t batch = compressed.dim() - 1;
  const int64_t plain_dim = batch + (CompressesRows(tensor.layout()) ? 1 : 0);
  const bool has_blocks = tensor.layout() == at::kSparseBsr || tensor.layout() == at::kSparseBsc;
  const int64_t block = has_blocks ? std::max<int64_t>(values.size(plain_dim + 1), 1) : 1;
  const auto is_within = [](const at::Tensor& indices, int64_t end) {
    return indices.numel() == 0 ||
           (indices.min().item<int64_t>() >= 0 && indices.max().item<int64_t>() < end);
  };
  TORCH_CHECK_VALUE(
      is_within(compressed, plain.size(-1) + 1) && is_within(plain, tensor.size(plain_dim) / block),
      "a sparse tensor has an index that is out of bounds");
}

at::Tensor DecodeSparse(FormReader& reader, const rpc::Tensor& sent, at::Layout layout) {
  const bool is_coalesced = reader.Number() != 0;
  const at::DimVector sizes = reader.List();
  std::vector<at::Tensor> parts(layout == at::kSparse ? 2 : 3);
  for (at::Tensor& part : parts) {
    const int64_t begin = reader.Number();
    const int64_t bytes = reader.Number();
    part = DecodeGeometry(reader, sent, begin, bytes);
  }
  const at::TensorOptions options = parts.back().options().layout(layout);
  if (layout == at::kSparse) {
    at::_validate_sparse_coo_tensor_args(parts[0], parts[1], sizes);
    return at::_sparse_coo_tensor_unsafe(parts[0], parts[1], sizes, options, is_coalesced);
  }
  at::Tensor tensor =
      at::_sparse_compressed_tensor_unsafe(parts[0], parts[1], parts[2], sizes, options);
  CheckCompressedIndices(tensor, parts[0], parts[1], parts[2]);
  return tensor;
}

}  // namespace

rpc::Tensor Encode(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.is_cpu(),
                    "RPC has no device maps, and takes CPU tensors; this one is on ",
                    tensor.device());
  const bool is_sparse = IsSparse(tensor.layout());
  TORCH_CHECK_VALUE((is_sparse || tensor.layout() == at::kStrided) && !tensor.is_nested() &&
                        !tensor.is_quantized(),
                    "RPC takes strided and sparse tensors, and none that is nested or quantized");
  FormWriter writer;
  writer.Number(static_cast<int64_t>(tensor.layout()));
  writer.Number(tensor.requires_grad());
  rpc::Tensor encoded = is_sparse ? EncodeSparse(tensor, writer) : EncodeDense(tensor, writer);
  encoded.form = std::move(writer.form);
  return encoded;
}

at::Tensor Decode(const rpc::Tensor& sent) {
  // Any waiting thread may decode, and its inference mode must not affect the receiver's tensor.
  const c10::InferenceMode ordinary(false);
  FormReader reader{sent.form};
  const auto layout = static_cast<at::Layout>(reader.Number());
  const bool requires_grad = reader.Number() != 0;
  TORCH_CHECK_VALUE(layout == at::kStrided || IsSparse(layout), "a tensor has an unknown layout");
  const at::Tensor tensor =
      layout == at::kStrided ? DecodeDense(reader, sent) : DecodeSparse(reader, sent, layout);
  return requires_grad ? tensor.requires_grad_() : tensor;
}

}  // namespace plait::libtorch::detail
