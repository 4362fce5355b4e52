#include "rpc/wire.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <map>

#include "rpc/signer.h"

namespace plait::rpc::detail {
namespace {

// A tensor up to this size goes in the head, since a copy costs less than another send.
constexpr uint64_t kInlineBytes = 4 << 10;

// Indexed by Kind.
constexpr auto kMinNumbers = std::to_array<size_t>({0, 1, 1, 1, 3, 3, 0, 0, 1, 1, 1, 1, 2, 2, 2});

void Require(bool holds, const char* what) {
  if (!holds) throw Error(PLAIT_ERROR_INVALID, std::string("a message has ") + what);
}

void Limit(uint64_t value, uint64_t most, const char* what) {
  if (value <= most) return;
  throw Error(PLAIT_ERROR_LIMIT, "a message has " + std::to_string(value) + " " + what +
                                     "; the limit is " + std::to_string(most));
}

struct Writer {
  void Number(uint64_t value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
  }
  void Text(std::string_view text) {
    Number(text.size());
    bytes += text;
  }
  void Numbers(const std::vector<uint64_t>& values) {
    Limit(values.size(), kMaxItems, "items in a list");
    Number(values.size());
    for (const uint64_t value : values) Number(value);
  }

  std::string bytes;
};

struct Reader {
  std::string_view Take(uint64_t count) {
    Require(count <= rest.size(), "been cut short");
    const std::string_view taken = rest.substr(0, count);
    rest.remove_prefix(count);
    return taken;
  }
  uint64_t Number() {
    uint64_t value = 0;
    std::memcpy(&value, Take(sizeof(value)).data(), sizeof(value));
    return value;
  }
  // The length of a list, whose items take at least one number each.
  uint64_t Count() {
    const uint64_t count = Number();
    Require(count <= kMaxItems && count <= rest.size() / sizeof(uint64_t), "too long a list");
    return count;
  }
  std::string_view Text() { return Take(Number()); }
  std::vector<uint64_t> Numbers() {
    std::vector<uint64_t> values(Count());
    for (uint64_t& value : values) value = Number();
    return values;
  }

  std::string_view rest;
};

// A tensor is its form, and then 0 and its data, or the number (from 1) of the earlier tensor whose
// data it shares.
void WriteTensors(Writer& writer, std::vector<Blob>& blobs, const std::vector<Tensor>& tensors) {
  std::map<std::pair<const void*, uint64_t>, uint64_t> numbers;
  writer.Number(tensors.size());
  for (uint64_t number = 1; number <= tensors.size(); ++number) {
    const Tensor& tensor = tensors[number - 1];
    Limit(tensor.bytes, kMaxTensorBytes, "bytes in a tensor");
    Require(tensor.data || tensor.bytes == 0, "a tensor with null data");
    writer.Text(tensor.form);
    if (tensor.shares_data && tensor.bytes != 0 && tensors.size() > 1) {
      const auto [first, is_new] = numbers.try_emplace({tensor.data.get(), tensor.bytes}, number);
      if (!is_new) {
        writer.Number(first->second);
        continue;
      }
    }
    writer.Number(0);
    writer.Number(tensor.bytes);
    if (tensor.bytes > kInlineBytes) {
      blobs.push_back({tensor.data, tensor.bytes});
    } else {
      writer.bytes += std::string_view(static_cast<const char*>(tensor.data.get()), tensor.bytes);
    }
  }
}

void ReadTensors(Reader& reader, std::vector<Blob>& blobs, std::vector<Tensor>& tensors) {
  auto blob = blobs.begin();
  tensors.resize(reader.Count());
  std::vector<bool> has_own_data(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    Tensor& tensor = tensors[i];
    tensor.form = reader.Text();
    if (const uint64_t number = reader.Number(); number != 0) {
      Require(number <= i && has_own_data[number - 1], "a tensor that shares the data of none");
      Tensor& first = tensors[number - 1];
      tensor.data = first.data;
      tensor.bytes = first.bytes;
      tensor.shares_data = first.shares_data = true;
      continue;
    }
    tensor.bytes = reader.Number();
    has_own_data[i] = tensor.bytes != 0;
    if (tensor.bytes > kInlineBytes) {
      Require(blob != blobs.end() && blob->bytes == tensor.bytes, "a tensor without its data");
      tensor.data = std::move(blob++->data);
      continue;
    }
    const std::string_view data = reader.Take(tensor.bytes);
    tensor.data = AllocateBlob(tensor.bytes);
    if (tensor.data) data.copy(static_cast<char*>(tensor.data.get()), data.size());
  }
  Require(blob == blobs.end(), "data for no tensor");
}

}  // namespace

Packet Encode(const Frame& frame) {
  Limit(frame.tensors.size(), kMaxItems, "tensors");
  Limit(frame.refs.size(), kMaxItems, "references");
  Limit(frame.bytes.size(), kMaxHeadBytes, "bytes outside its tensors");
  Packet packet;
  Writer writer;
  writer.bytes.reserve(256 + frame.bytes.size());
  for (const uint64_t field : {static_cast<uint64_t>(frame.kind), frame.call, frame.depth,
                               frame.context, frame.message, frame.is_constant, frame.pin}) {
    writer.Number(field);
  }
  writer.Numbers(frame.numbers);
  writer.Text(frame.name);
  writer.Text(frame.bytes);
  WriteTensors(writer, packet.blobs, frame.tensors);
  writer.Numbers(frame.tracked);
  writer.Number(frame.refs.size());
  for (const RefId& ref : frame.refs) {
    writer.Number(ref.owner);
    writer.Number(ref.id);
  }
  Limit(writer.bytes.size(), kMaxHeadBytes, "bytes outside its large tensors");
  packet.head = std::move(writer.bytes);
  return packet;
}

Frame Decode(Packet packet, int32_t workers) {
  Reader reader{packet.head};
  const uint64_t kind = reader.Number();
  Require(kind < kMinNumbers.size(), "an unknown kind");
  Frame frame{static_cast<Kind>(kind)};
  for (uint64_t* field : {&frame.call, &frame.depth, &frame.context, &frame.message,
                          &frame.is_constant, &frame.pin}) {
    *field = reader.Number();
  }
  Require(CreatorOf(frame.context) < workers, "a context of no worker");
  frame.numbers = reader.Numbers();
  Require(frame.numbers.size() >= kMinNumbers[kind], "too few numbers");
  const bool names_id =
      frame.kind == Kind::kCreate || frame.kind == Kind::kFetch || frame.kind == Kind::kHold;
  Require(!names_id || CreatorOf(frame.numbers[0]) < workers, "a reference of no worker");
  Require(frame.kind != Kind::kRelease || CreatorOf(frame.numbers[1]) < workers,
          "a context of no worker");
  const bool names_pass = frame.kind == Kind::kDiscover || frame.kind == Kind::kGradient;
  Require(!names_pass || CreatorOf(frame.numbers[0]) < workers, "a backward pass of no worker");
  frame.name = reader.Text();
  frame.bytes = reader.Text();
  ReadTensors(reader, packet.blobs, frame.tensors);
  frame.tracked = reader.Numbers();
  for (const uint64_t index : frame.tracked) {
    Require(index < frame.tensors.size(), "a variable of no tensor");
  }
  frame.refs.resize(reader.Count());
  for (RefId& ref : frame.refs) {
    const uint64_t owner = reader.Number();
    ref = {static_cast<int32_t>(owner), reader.Number()};
    Require(owner < static_cast<uint64_t>(workers) && CreatorOf(ref.id) < workers,
            "a reference of no worker");
  }
  Require(reader.rest.empty(), "bytes past its end");
  return frame;
}

std::string Encode(const Envelope& envelope) {
  Writer writer;
  writer.bytes.reserve(sizeof(uint64_t) * (3 + envelope.sizes.size()) + envelope.head.size() +
                       kSignatureBytes);
  writer.Number(envelope.tag);
  writer.Number(envelope.is_indirect ? 1 : 0);
  writer.Numbers(envelope.sizes);
  return std::move(writer.bytes += envelope.head);
}

Envelope DecodeEnvelope(std::string_view bytes) {
  Reader reader{bytes};
  Envelope envelope{static_cast<uint32_t>(reader.Number()), reader.Number() != 0, reader.Numbers()};
  Require(!envelope.is_indirect || envelope.sizes.size() == 1, "a stray envelope");
  for (const uint64_t size : envelope.sizes) Limit(size, kMaxTensorBytes, "bytes in a tensor");
  envelope.head = reader.rest;
  return envelope;
}

std::shared_ptr<void> AllocateBlob(uint64_t bytes) {
  // Faulting small pages in would take longer than receiving the data.
  constexpr uint64_t kHugePage = 2 << 20;
  const bool is_huge = bytes >= 2 * kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, is_huge ? kHugePage : 64, std::max<uint64_t>(bytes, 1)) != 0) {
    return nullptr;
  }
  if (is_huge) madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  return {memory, std::free};
}

}  // namespace plait::rpc::detail
