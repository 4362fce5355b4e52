#include <algorithm>
#include <random>

#include "ddp/collectives.h"
#include "ddp/layout.h"

namespace plait::ddp {
namespace {

struct Summary {
  uint64_t hash;
  uint64_t text_bytes;
  uint64_t bucket_bytes;
  uint64_t blocks;
  uint64_t identity;
};

std::string Describe(const Parameter& parameter) {
  const char* const type = plait_name_format(PLAIT_TYPES, parameter.type);
  std::string text = std::to_string(parameter.count) + " " + (type != nullptr ? type : "unknown");
  if (!parameter.shape.empty()) text += " as " + parameter.shape;
  if (parameter.complex) text += ", complex";
  if (parameter.frozen) text += ", frozen";
  if (parameter.row != 0) text += ", in sparse rows of " + std::to_string(parameter.row);
  return text;
}

// FNV-1a, which unlike std::hash is the same in every build.
uint64_t Mix(uint64_t hash, const std::string& text) {
  for (const char each : text + '\n') hash = (hash ^ static_cast<uint8_t>(each)) * 0x100000001b3;
  return hash;
}

// A text's fields are each parameter's name, and then its description.
std::vector<std::string> Split(const std::string& text) {
  std::vector<std::string> fields;
  for (size_t at = 0; at < text.size(); at += fields.back().size() + 1)
    fields.emplace_back(&text[at]);
  return fields;
}

// Broadcasts the root's text, and returns its fields.
std::vector<std::string> FieldsOf(Communicator& comm, int32_t root, std::string text,
                                  uint64_t bytes) {
  text.resize(bytes);
  const std::span whole = std::as_writable_bytes(std::span(text));
  if (bytes != 0) comm.PostOnHost(Broadcast(whole.data(), bytes, root), whole);
  comm.AwaitAll();
  return Split(text);
}

std::string FirstDifference(const std::vector<std::string>& first,
                            const std::vector<std::string>& other, int32_t root, int32_t rank) {
  size_t at = 0;
  while (at + 1 < std::min(first.size(), other.size()) && first[at + 1] == other[at + 1]) at += 2;
  const auto side = [at](const std::vector<std::string>& fields) {
    return at + 1 < fields.size() ? "\"" + fields[at] + "\" (" + fields[at + 1] + ")" : "nothing";
  };
  const std::string name = "rank " + std::to_string(rank);
  const std::string root_has = "rank " + std::to_string(root) + " has ";
  std::string text = "the ranks' models differ, first at tensor " + std::to_string(at / 2) + ": " +
                     root_has + side(first) + ", but " + name + " has " + side(other);
  if (first.size() == other.size()) return text;
  return text + "; in all, " + root_has + std::to_string(first.size() / 2) + " and " + name +
         " has " + std::to_string(other.size() / 2);
}

void Validate(const Parameter& parameter) {
  const auto refuse = [&](const std::string& why) {
    throw Error(PLAIT_ERROR_INVALID,
                "\"" + parameter.name + "\" (" + Describe(parameter) + ") " + why);
  };
  if (plait_type_size(parameter.type) == 0) refuse("has no known type");
  if (!parameter.frozen && !IsFloat(parameter.type)) refuse("must be floating-point, or frozen");
  if (parameter.count >> 48 != 0) refuse("is too large");
  if (parameter.row != 0 && parameter.count % parameter.row != 0) refuse("is not whole rows");
}

// Allgathers the summaries. `text` gets this rank's fields, for FieldsOf.
std::vector<Summary> Summarize(Communicator& comm, std::span<const Parameter> parameters,
                               uint64_t bucket_bytes, bool blocks, std::string& text) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const Parameter& parameter : parameters) {
    for (std::string field : {parameter.name, Describe(parameter)}) {
      std::ranges::replace(field, '\0', ' ');
      text += field + '\0';
    }
    hash = Mix(hash, Describe(parameter));
  }
  std::vector<Summary> all(comm.size(),
                           {hash, text.size(), bucket_bytes, blocks, std::random_device()()});
  comm.PostAllgather(all);
  comm.AwaitAll();
  return all;
}

void RequireSameBuckets(const std::vector<Summary>& all, int32_t root, int32_t rank) {
  if (all[rank].bucket_bytes == all[root].bucket_bytes) return;
  throw Error(PLAIT_ERROR_MISMATCH, "rank " + std::to_string(root) + " has buckets of " +
                                        std::to_string(all[root].bucket_bytes) +
                                        " bytes, but rank " + std::to_string(rank) + " has " +
                                        std::to_string(all[rank].bucket_bytes));
}

}  // namespace

uint64_t Verify(Communicator& comm, std::span<const Parameter> parameters, uint64_t bucket_bytes,
                bool blocks) {
  std::string text;
  const std::vector<Summary> all = Summarize(comm, parameters, bucket_bytes, blocks, text);
  for (int32_t rank = 1; rank < comm.size(); ++rank) {
    if (all[rank].hash != all[0].hash) {
      const std::vector<std::string> first = FieldsOf(comm, 0, text, all[0].text_bytes);
      const std::vector<std::string> other = FieldsOf(comm, rank, text, all[rank].text_bytes);
      throw Error(PLAIT_ERROR_MISMATCH, FirstDifference(first, other, 0, rank));
    }
    if (all[rank].blocks != all[0].blocks) {
      throw Error(PLAIT_ERROR_MISMATCH,
                  "only one of ranks 0 and " + std::to_string(rank) +
                      " waits for its device in each step; give all the same "
                      "TORCH_NCCL_ASYNC_ERROR_HANDLING and TORCH_NCCL_BLOCKING_WAIT, or in C++ the "
                      "same before_following");
    }
    RequireSameBuckets(all, 0, rank);
  }
  std::ranges::for_each(parameters, Validate);
  return all[0].identity;
}

uint64_t VerifyAgainst(Communicator& comm, int32_t root, std::span<const Parameter> parameters,
                       uint64_t bucket_bytes) {
  std::string text;
  const std::vector<Summary> all = Summarize(comm, parameters, bucket_bytes, true, text);
  const auto differs = [&](const Summary& each) { return each.hash != all[root].hash; };
  if (std::ranges::any_of(all, differs)) {
    const std::vector<std::string> first = FieldsOf(comm, root, text, all[root].text_bytes);
    if (differs(all[comm.rank()])) {
      throw Error(PLAIT_ERROR_MISMATCH, FirstDifference(first, Split(text), root, comm.rank()));
    }
  }
  RequireSameBuckets(all, root, comm.rank());
  return all[root].identity;
}

}  // namespace plait::ddp
