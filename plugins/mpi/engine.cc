#include "plugins/mpi/engine.h"

#include <string>
#include <utility>

#include "plait/error.hpp"

namespace plait::mpi {
namespace {

// Open MPI's peers share a pool of fragments, and a silent one must not get them all.
constexpr size_t kMaxSendsToOneRank = 8;
constexpr int kMaxReceivesInOnePoll = 16;
constexpr int kPacketTag = 0;

}  // namespace

void CheckMpi(int code, const char* what) {
  if (code == MPI_SUCCESS) return;
  // MPI_Error_string is not safe after a failed MPI_Init.
  throw Error(PLAIT_ERROR_SYSTEM, std::string(what) + " failed with code " + std::to_string(code));
}

void Engine::Open(uint64_t group) {
  const MutexLock lock(mutex_);
  events_.try_emplace(group);
}

void Engine::Close(uint64_t group) {
  const MutexLock lock(mutex_);
  events_.erase(group);
  for (auto& [mpi_rank, link] : links_) {
    std::erase_if(link.waiting, [group](const Operation& operation) {
      return operation.packet.header().group == group;
    });
  }
}

void Engine::Stop() {
  const MutexLock lock(mutex_);
  communicator_ = MPI_COMM_NULL;
}

void Engine::Send(int mpi_rank, Packet packet, bool ends_message) {
  const MutexLock lock(mutex_);
  RequireRunning();
  Link& link = links_[mpi_rank];
  link.waiting.push_back({std::move(packet), ends_message});
  StartSends(mpi_rank, link);
}

Events Engine::Poll(uint64_t group) {
  const MutexLock lock(mutex_);
  RequireRunning();
  StartReceives();
  Events& events = events_.at(group);
  for (auto& [mpi_rank, link] : links_) {
    CollectFinished(link);
    StartSends(mpi_rank, link);
    if (link.broken) events.broken.push_back(mpi_rank);
  }
  return std::exchange(events, {});
}

void Engine::RequireRunning() const {
  if (communicator_ == MPI_COMM_NULL) throw Error(PLAIT_ERROR_SYSTEM, "MPI has been finalized");
}

void Engine::StartReceives() {
  for (int i = 0; i < kMaxReceivesInOnePoll; ++i) {
    int found = 0, size = 0;
    MPI_Status status;
    CheckMpi(MPI_Iprobe(MPI_ANY_SOURCE, kPacketTag, communicator_, &found, &status), "MPI_Iprobe");
    if (!found) return;
    MPI_Get_count(&status, MPI_BYTE, &size);
    Link& link = links_[status.MPI_SOURCE];
    Operation& operation = link.receiving.emplace_back(Operation{Packet(size)});
    link.broken |= MPI_Irecv(operation.packet.data(), size, MPI_BYTE, status.MPI_SOURCE, kPacketTag,
                             communicator_, &operation.request) != MPI_SUCCESS;
  }
}

void Engine::StartSends(int mpi_rank, Link& link) {
  while (!link.broken && !link.waiting.empty() && link.sending.size() < kMaxSendsToOneRank) {
    Operation& operation = link.sending.emplace_back(std::move(link.waiting.front()));
    link.waiting.pop_front();
    link.broken |= MPI_Isend(operation.packet.data(), operation.packet.size(), MPI_BYTE, mpi_rank,
                             kPacketTag, communicator_, &operation.request) != MPI_SUCCESS;
  }
}

void Engine::CollectFinished(Link& link) {
  for (; FirstIsDone(link, link.receiving); link.receiving.pop_front()) {
    Packet& packet = link.receiving.front().packet;
    const auto events = events_.find(packet.header().group);
    if (events != events_.end()) events->second.arrived.push_back(std::move(packet));
  }
  for (; FirstIsDone(link, link.sending); link.sending.pop_front()) {
    const Operation& operation = link.sending.front();
    const Header& header = operation.packet.header();
    const auto events = events_.find(header.group);
    if (!operation.ends_message || events == events_.end()) continue;
    events->second.sent.push_back(header.message);
  }
}

bool Engine::FirstIsDone(Link& link, std::deque<Operation>& operations) {
  if (link.broken || operations.empty()) return false;
  int done = 0;
  link.broken = MPI_Test(&operations.front().request, &done, MPI_STATUS_IGNORE) != MPI_SUCCESS;
  return done && !link.broken;
}

}  // namespace plait::mpi
