// Every duration and threshold of the core that is not an option, each with its reason.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>

namespace plait::core {

using namespace std::chrono_literals;

// ---- Requests and progress

// Bounds the memory that a program which never waits can take.
constexpr uint64_t kMaxPendingRequests = uint64_t{1} << 20;
// Reading the clock costs more than a poll does.
constexpr int kPollsPerClockRead = 31;
// Polling a transport that has no task adds to a small call's latency, so it is done rarely.
constexpr int kPollsPerIdlePoll = 256;
// A waiting thread with a core to itself offers the core to others after this long, and again each
// time that the wait has doubled, up to the longest gap. A rank that comes during a yield waits.
constexpr auto kSpinBeforeYield = 5us, kMaxYieldGap = 100us;
// The longest that a thread spins, whatever `spin_us` says, if others need its core or its quota.
constexpr auto kSharedSpin = 500us;
// A thread shares its core if others took more than this part of its waiting, over the last one or
// two periods. Timers and ticking threads take less.
constexpr int kSharedCoreDivisor = 8;
constexpr auto kSharedCorePeriod = 50ms;
// If a round of polls finds nothing and takes longer, the thread was preempted.
constexpr auto kPreemptedPoll = 200us;
// How often a thread that spins for long asks the kernel whether the host is short of cores.
constexpr auto kHostLoadInterval = 1ms;
// How long a cgroup counts as short of quota after it was throttled.
constexpr auto kThrottledMemory = 10s;
// How long a worker thread waits for the next part of a collective before it sleeps.
constexpr auto kWorkerSpin = 100us;
// It ends after sleeping this long, so that it never keeps a process alive. Starting another takes
// far less than a thousandth of that.
constexpr auto kWorkerLifetime = 500ms;
// The most threads for one rank's collective. About as many fill a socket's memory bus.
constexpr uint32_t kMaxThreads = 8;
// How long the background thread spins. Short, since the cores belong to the application.
constexpr auto kBackgroundSpin = 20us;
// After a post, the background thread wakes at this interval for a while, so that the next posts
// need no system call to wake it.
constexpr auto kBackgroundTick = 1ms;
constexpr auto kBackgroundTickDuration = 50ms;
// Posts on a device that are closer than this are a burst. The background thread would compete with
// them for the group's lock, so it stays away, unless this many requests are pending.
constexpr auto kPostBurstGap = 50us;
constexpr uint64_t kMaxBurstRequests = 1024;
// Meanwhile one post in this many retires what has finished.
constexpr uint64_t kRetireInterval = 32;
// How often a plugin that offers no descriptor to sleep on is polled.
constexpr auto kPollInterval = 1ms;
// A peer that is stopped halfway through waking this rank must not hold up its other messages.
constexpr auto kMaxSleep = 250ms;
// How long a group goes unused before the background thread gives it idle progress. Doing that for
// a busy group would slow it.
constexpr auto kIdleAfter = 5ms;
// How soon a step that ran out of memory or descriptors is tried again.
constexpr auto kOutOfMemoryPause = 1ms;
// The same for the background thread, which warns each time.
constexpr auto kBackgroundErrorPause = 100ms;
// How long destroying a group waits for an aborted plugin to give its tasks back.
constexpr auto kCloseTimeout = 5s;
// How long an exit or an abort waits for a group's lock, whose holder may be stuck in a plugin, or
// be exiting from a signal handler.
constexpr auto kStuckLockTimeout = 200ms;
// For fairness: after one level of a two-level backend has matched this many receives from any
// source in a row, the other level is polled first.
constexpr int kMaxAnySourceStreak = 16;

// ---- Failure policy

// How long the control mesh has to say why a plugin lost a peer, before the plugin's own message
// is reported.
constexpr auto kLostPeerCauseTimeout = 500ms;
// How long a receive may go on collecting data that a lost peer had already sent.
constexpr auto kDrainTimeout = 100ms;

// ---- Algorithms and devices

// These two bound how long one call of progress holds the group's lock.
constexpr int kMaxResumesPerStep = 4;
constexpr int kMaxDeviceStepsPerPoll = 8;
// These two bound how many tasks a direct exchange has with a host plugin at once.
constexpr int kAlltoallPeersPerRound = 8;
constexpr int kRootPeersPerRound = 16;
// The scratch of a direct reduce-scatter on the host, and of a two-level one, in pieces.
constexpr uint64_t kDirectScratchPieces = 4;
constexpr uint64_t kTwoLevelScratchPieces = 16;
// Pieces in a chunk of a two-level broadcast or reduce: enough to fill a pipeline across the hosts.
constexpr uint64_t kPiecesPerChunk = 16;
// The butterfly works on a chunk at a time, which bounds its scratch. A chunk has between these
// numbers of pieces: enough, if it can, to take this many times as long as its rounds' latency.
constexpr uint64_t kMinChunkPieces = 4, kMaxChunkPieces = 32, kChunkLatencies = 32;
// A reduction takes the ring once each rank's block has this many pieces. Then its many rounds
// matter little, and it combines one piece while another travels.
constexpr uint64_t kRingPieces = 16;
// The data that a message of the mismatch check can hold. Copying more would cost about as much as
// a message of its own. Without tags every message has the full length, so there it is short.
constexpr uint64_t kTaggedCheckPayload = 32 << 10, kUntaggedCheckPayload = 1 << 10;
// How fast a core copies or combines data, for comparing algorithms.
constexpr uint64_t kMemoryBytesPerUs = 10'000;
// The network is timed with messages of these two lengths, both past most plugins' switch to a
// rendezvous, and with one byte. The best of a few tries counts.
constexpr uint64_t kShortProbeBytes = 128 << 10, kLongProbeBytes = 512 << 10;
constexpr int kProbeTries = 3;
// Devices read fastest at multiples of this.
constexpr uint64_t kDeviceAlignment = 256;
// Pooled device and staging memory is a power of two, and at least a page.
constexpr uint64_t kMinPooledBytes = 4096;
// A device wakes nobody, so the core polls it. The pause between polls is the time waited so far
// divided by this, and lies between kMinDevicePollInterval and kPollInterval.
constexpr int kDevicePollDivisor = 64;
constexpr auto kMinDevicePollInterval = 20us;
// How many of a group's device collectives are remembered to predict the next. A loop with up to
// half as many is learned whole.
constexpr size_t kCollectiveHistory = 8192;
// The same for the lengths that two ranks exchange. An all-to-all may search one for each peer.
constexpr size_t kPairHistory = 256;
// How long an abort waits for the other ranks' failure callbacks. PyTorch's may take a second.
constexpr auto kAbortBarrierTimeout = 3s;
// How often a group's watchdog looks for a stuck launch or replay.
constexpr auto kWatchdogTick = 50ms;
// A rank that left in good order may have done its part of a launch or replay that is merely slow.
constexpr auto kStallLeaveGrace = 2s;
// A group's graphs share this many events, so that a watchdog's tick takes a bounded time.
constexpr size_t kMaxReplayEvents = 64;
// A longer message between hosts is no control traffic, and deserves UCX or Gloo.
constexpr uint64_t kMaxQuietMeshBytes = 64 << 10;

// ---- Membership

// A rank may die just after doing its part, so its death fails nothing for this long. A rank that
// waits behind another waits twice, and must still name the death within 100 ms.
constexpr auto kDeathGrace = 40ms;
// A rank that left in good order has sent all that it meant to, but a network can be slow.
constexpr auto kLeaveGrace = 500ms;
// After any rank times out, a rank that has not answered by then is reported as not responding.
constexpr auto kTimeoutReplyWait = 300ms;
// Before connecting around a lost member, so that a job which is ending makes no new connections.
constexpr auto kRingRepairDelay = 200ms;
// A member may have finished creating a subgroup just before it began to shrink the parent.
constexpr auto kParentShrinkGrace = 200ms;
// How long a plugin's "peer lost" at opening waits for the event that names the real cause.
constexpr auto kOpenFailureCauseWait = 500ms;
// How long creation waits for the sentinels, so that a death just after it can be proven.
constexpr auto kSentinelSetupTimeout = 2s;
// How long a shrink with no majority waits for proof that an unreachable rank has died.
constexpr auto kDeathProofWait = 500ms;
// The kernel closes a process's sockets one by one. Sentinels that end further apart show no exit.
constexpr auto kMaxSentinelEndGap = 500ms;
// After the sentinels show an exit, how long a dial may still get through and disprove it.
constexpr auto kExitDisproofWait = 20ms;
// How long dials may be rejected while a sentinel stands: the peer lives, or will prove dead.
constexpr auto kRejectedDialTimeout = 1s;
// Calls with no deadline must not wait forever for a silent host. With kTcpUserTimeout, this makes
// the default deadline.
constexpr auto kSilentPeerTimeout = 9min;
// Dials in a row that are accepted and then closed, as a proxy does when the peer is gone.
constexpr int kMaxBrokenRedials = 6;
// The pause between dials doubles. It starts short, since a dying process breaks connections too.
constexpr auto kMinRedialPause = 1ms, kMaxRedialPause = 100ms;
// The same for sentinels, which carry no messages and so can wait longer.
constexpr std::chrono::nanoseconds kMinSentinelPause = 20ms, kMaxSentinelPause = 5s;
// Messages for an unknown group are kept, unless it is among the last few groups to end.
constexpr size_t kMaxEarlyMessages = 65536, kRememberedGroups = 256;
// Longer messages on the mesh go in fragments, so that no frame nears the protocol's limit.
constexpr size_t kMeshFragmentBytes = size_t{1} << 20;
// A receiver with no reply to carry its acknowledgement sends one after this many bytes.
constexpr size_t kMeshAcknowledgeBytes = 16384;
// The most ranks that shm takes. A larger host counts as several.
constexpr int kMaxRanksPerHost = 256;

// ---- Growing a group

// Members stop training for a newcomer that has said that it is ready. If it was stopped or cut off
// since, they wait this long for its first answer, and by default this long for the rest.
constexpr auto kNewcomerReplyWait = 1s;
constexpr auto kAdmissionTimeout = 1min;
// How often a newcomer may have the members set up a group that then fails, and how often by
// a timeout.
constexpr int kMaxJoinAttempts = 8, kMaxJoinTimeouts = 2;
// The ranks of a merging group wait this much longer than their rank 0, which says why it gave up.
constexpr auto kMergeReportWait = 5s;
// A shrink waits for the publisher to stop, so none of its calls may block for long.
constexpr auto kPublishTimeout = 250ms;
// How often rank 0 checks its record in a store that it does not serve, and a newcomer reads it.
constexpr auto kRepublishInterval = 500ms;
// Two honest writers of the record settle in two tries.
constexpr int kMaxPublishRaces = 8;
// A store is briefly closed between epochs. After this long rank 0's replacement serves it.
constexpr auto kAbandonedStoreWait = 500ms;
// If no rank 0 has come to it by then, it closes the store for a moment.
constexpr auto kServeInVainLimit = 3 * kRepublishInterval;
// How long a newcomer leaves alone an address at which the server was gone, or has just closed the
// connection, as it does at the end of each epoch.
constexpr auto kEndedServerPause = 5s, kClosedServerPause = 1s;
// How often survivors set their group up again after a connection failed though nobody was lost.
constexpr int kMaxShrinkRetries = 2;

// ---- Rendezvous, stores and connections

// How long rank 0 stays after a failure, for latecomers to hear of it, or after its deadline, for a
// last rank that came just in time.
constexpr auto kRendezvousLinger = 500ms;
// How often a rank looks at its second source of news: the store for rank 0, rank 0 for the others.
constexpr auto kRendezvousPollInterval = 50ms;
// How long a rank has to reconnect to rank 0 after a proxy breaks its connection.
constexpr auto kRendezvousReconnectTimeout = 1s;
// The store's record of rank 0 may be stale, so it is read again after this much silence.
constexpr auto kRendezvousDialTimeout = 2s;
// How long rank 0, which knows the most, has to explain a failed relay, or a rank's timeout.
constexpr auto kRelayFailureCauseWait = 500ms, kGiveUpReplyWait = 1000ms;
// A dialer with the wrong secret may be a stranger, so the rank that it claimed may still come.
constexpr auto kAuthFailureGrace = 8s;
// Bounds the memory that strangers can make a store's server use.
constexpr size_t kRememberedAuthFailures = 256;
// How long one of a store's addresses may stay silent before the next is tried.
constexpr auto kStoreDialTimeout = 3s;
// Between look-ups of a name that does not exist yet, so as not to flood the resolver.
constexpr auto kNameLookupPause = 250ms;
// The server times a store's wait. The client allows this much more, for a server that has stopped.
constexpr auto kStoreWaitMargin = 2s;
// A proxy may break new connections. After this many in a row the store counts as lost.
constexpr int kMaxBrokenStoreDials = 8;
// Strangers must not hold descriptors: a connection has this long to authenticate, among this many.
constexpr auto kHandshakeTimeout = 10s;
constexpr int kMaxPendingHandshakes = 256;
// How long a closing listener waits for its last frames to leave. A stopped peer takes none.
constexpr auto kHubFlushTimeout = 1s;
// After running out of descriptors or memory, so that a lasting shortage does not spin a core.
constexpr auto kAcceptRetryPause = 50ms, kHubRetryPause = 100ms;
// A shortage is reported once it has lasted this long, with no gap this long between failed tries.
constexpr auto kLastingShortage = 1000ms, kShortageGap = 500ms;
// Reads from one connection in a row, so that a busy peer cannot starve the others.
constexpr int kMaxReadsPerPump = 64;
// Often enough that a firewall or NAT does not forget an idle connection.
constexpr auto kTcpKeepalive = 15s;
// A connection whose data or keepalives go unanswered for so long ends, and is made again.
constexpr auto kTcpUserTimeout = 60s;
// Backoff's pause grows between these: quick for a rank that is nearly there, cheap for a late one.
constexpr std::chrono::nanoseconds kMinBackoff = 500us, kMaxBackoff = 50ms;
// Some programs close every possible descriptor before an exec, so a higher limit is not free.
constexpr uint64_t kWantedDescriptorLimit = uint64_t{1} << 18;
// The clock's thread ticks slowly to spare an idle process, and fast while a short timeout runs.
constexpr std::chrono::nanoseconds kSlowClockTick = 1s, kFastClockTick = 100ms;
constexpr uint64_t kShortTimeoutMs = 20'000;
// How late a tick may be, on a busy machine, before the process counts as suspended.
constexpr auto kClockTickSlack = 150ms;
// A quicker yield ran no other thread. After this many slower ones, the kernel is asked to confirm.
constexpr auto kSlowYield = 1500ns;
constexpr int kSlowYieldsPerCheck = 16;
// RecentTime is exact for this many reads in a tick of the coarse clock, then on one in a stride.
constexpr uint32_t kExactReadsPerTick = 256, kRecentTimeStride = 16;

}  // namespace plait::core
