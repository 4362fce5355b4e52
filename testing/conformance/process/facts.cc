#include "testing/conformance/process/facts.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio_ext.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <clocale>
#include <cstring>
#include <exception>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>

#include "testing/conformance/process/thread_state.h"

namespace plait::conformance {
namespace {

template <typename... Parts>
std::string Text(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

std::string Hex(uint64_t value) { return Text("0x", std::hex, value); }
std::string YesOrNo(bool value) { return value ? "yes" : "no"; }

std::string Checksum(std::string_view bytes) {
  return "checksum " + Hex(std::hash<std::string_view>()(bytes) & 0xffff);
}

std::string FirstLine(const char* path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  return line;
}

std::string LinkTarget(const std::string& path) {
  std::error_code absent;
  return std::filesystem::read_symlink(path, absent);
}

template <typename Function>
std::string CodeAt(Function* function) {
  if (function == nullptr) return "none";
  Dl_info owner{.dli_fname = "an unknown library"};
  void* const address = reinterpret_cast<void*>(function);
  dladdr(address, &owner);
  return Text(address, " in ", owner.dli_fname);
}

std::string DescribeAction(int signal, const struct sigaction& action) {
  // The C library adds a flag of its own, even when it puts an action back.
  const unsigned flags = action.sa_flags & (SA_NOCLDSTOP | SA_NOCLDWAIT | SA_SIGINFO | SA_ONSTACK |
                                            SA_RESTART | SA_NODEFER | SA_RESETHAND);
  if (action.sa_handler == SIG_IGN) return "ignored";
  if (action.sa_handler == SIG_DFL) {
    return signal == SIGCHLD && (flags & SA_NOCLDWAIT) != 0 ? "SA_NOCLDWAIT" : "the default";
  }
  return Text(CodeAt(action.sa_handler), ", with flags ", Hex(flags), ", blocking ",
              SignalNames(SignalBits(action.sa_mask)));
}

void ObserveSignals(Facts& facts) {
  for (int signal = 1; signal <= SIGRTMAX; ++signal) {
    struct sigaction action{};
    if (sigaction(signal, nullptr, &action) != 0) continue;
    facts["the handler of " + SignalNames(uint64_t{1} << (signal - 1))] =
        DescribeAction(signal, action);
  }
  facts["the thread's blocked signals"] = ThreadState().BlockedSignals();
  sigset_t pending;
  sigpending(&pending);
  facts["the pending signals"] = SignalNames(SignalBits(pending));
  if (stack_t stack{}; sigaltstack(nullptr, &stack) == 0 && stack.ss_flags != SS_DISABLE) {
    facts["the thread's alternate signal stack"] = Text(stack.ss_size, " bytes at ", stack.ss_sp);
  }
  for (const auto& [which, name] : {std::pair(ITIMER_REAL, "the alarm (ITIMER_REAL)"),
                                    {ITIMER_VIRTUAL, "the timer ITIMER_VIRTUAL"},
                                    {ITIMER_PROF, "the timer ITIMER_PROF"}}) {
    itimerval timer{};
    getitimer(which, &timer);
    if (!timerisset(&timer.it_value)) continue;
    const int64_t period = timer.it_interval.tv_sec * 1'000'000 + timer.it_interval.tv_usec;
    facts[name] = period == 0 ? "armed once" : Text("armed every ", period, " us");
  }
}

void ObserveScheduling(Facts& facts) {
  Facts status = ReadStatus();
  for (const auto& [field, name] : {std::pair("Cpus_allowed_list", "the thread's CPU affinity"),
                                    {"Uid", "the user ids"},
                                    {"Gid", "the group ids"},
                                    {"Groups", "the supplementary groups"},
                                    {"CapEff", "the thread's capabilities"},
                                    {"NoNewPrivs", "the thread's no_new_privs"},
                                    {"Seccomp", "the thread's seccomp mode"}}) {
    facts[name] = status[field];
  }
  sched_param parameters{};
  sched_getparam(0, &parameters);
  facts["the thread's scheduling policy"] =
      Text(sched_getscheduler(0), ", at priority ", parameters.sched_priority);
  facts["the thread's nice value"] = Text(getpriority(PRIO_PROCESS, 0));
  constexpr int kIoprioWhoProcess = 1;  // Older kernels' headers lack it.
  facts["the thread's I/O priority"] = Text(syscall(SYS_ioprio_get, kIoprioWhoProcess, 0));
  facts["the thread's timer slack"] = Text(prctl(PR_GET_TIMERSLACK), " ns");
  facts["the thread's personality"] = Hex(personality(0xffffffff));
  int mode = 0;
  std::array<uint64_t, 16> nodes{};
  syscall(SYS_get_mempolicy, &mode, nodes.data(), 64 * nodes.size(), nullptr, 0);
  facts["the thread's NUMA memory policy"] = Text("mode ", mode, ", on nodes ", Hex(nodes[0]));
}

void ObserveLimits(Facts& facts) {
  constexpr std::array<const char*, RLIM_NLIMITS> kNames{
      "CPU",     "FSIZE", "DATA",  "STACK",      "CORE",     "RSS",  "NPROC",  "NOFILE",
      "MEMLOCK", "AS",    "LOCKS", "SIGPENDING", "MSGQUEUE", "NICE", "RTPRIO", "RTTIME"};
  const auto show = [](rlim_t value) { return value == RLIM_INFINITY ? "unlimited" : Text(value); };
  for (int resource = 0; resource < RLIM_NLIMITS; ++resource) {
    rlimit limit{};
    getrlimit(resource, &limit);
    facts[Text("the limit RLIMIT_", kNames[resource])] =
        "soft " + show(limit.rlim_cur) + ", hard " + show(limit.rlim_max);
  }
}

void* MapPage() { return mmap(nullptr, 1, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0); }
bool IsLocked(void* page) { return msync(page, 1, MS_INVALIDATE) != 0 && errno == EBUSY; }

void ObserveAttributes(Facts& facts) {
  const auto fetched = [](int option) {
    int value = 0;
    prctl(option, &value);
    return Text(value);
  };
  facts["the process's name"] = FirstLine("/proc/self/comm");
  facts["the thread's name"] = FirstLine("/proc/thread-self/comm");
  facts["the setting PR_SET_DUMPABLE"] = Text(prctl(PR_GET_DUMPABLE));
  facts["the setting PR_SET_THP_DISABLE"] = Text(prctl(PR_GET_THP_DISABLE, 0, 0, 0, 0));
  facts["the setting PR_SET_PDEATHSIG"] = fetched(PR_GET_PDEATHSIG);
  facts["the setting PR_SET_CHILD_SUBREAPER"] = fetched(PR_GET_CHILD_SUBREAPER);
  facts["the setting oom_score_adj"] = FirstLine("/proc/self/oom_score_adj");
  facts["the setting coredump_filter"] = FirstLine("/proc/self/coredump_filter");
  facts["the session"] = Text(getsid(0));
  facts["the process group"] = Text(getpgrp());
  facts["whether the program's own memory is locked"] = YesOrNo(IsLocked(OwnPage()));
  void* const fresh = MapPage();
  facts["whether new memory is locked, as by mlockall"] = YesOrNo(IsLocked(fresh));
  munmap(fresh, 1);
  siginfo_t child{};
  waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT);
  if (child.si_pid != 0) facts["the ended child that wait() would return"] = Text(child.si_pid);
}

// The C library reveals a random generator's state only by swapping another state in.
void ObserveGenerators(Facts& facts) {
  constexpr size_t kDefaultStateBytes = 128;
  std::array<int32_t, 2> stand_in{};
  char* const state = initstate(1, reinterpret_cast<char*>(stand_in.data()), sizeof(stand_in));
  facts["the state of rand() and random()"] = Checksum({state, kDefaultStateBytes});
  setstate(state);
  std::array<uint16_t, 3> seed{};
  std::memcpy(seed.data(), seed48(seed.data()), sizeof(seed));
  seed48(seed.data());
  facts["the state of drand48()"] = Text(seed[0], " ", seed[1], " ", seed[2]);
}

void ObserveLibraries(Facts& facts) {
  // A value may be a secret, and failures go into reports.
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view name(*entry, std::strcspn(*entry, "="));
    facts[Text("the environment variable ", name)] = "a value with " + Checksum(*entry);
  }
  facts["the working directory"] = LinkTarget("/proc/self/cwd");
  facts["the umask"] = ReadStatus()["Umask"];
  facts["the C locale"] = std::setlocale(LC_ALL, nullptr);
  facts["whether the thread has a locale of its own"] =
      YesOrNo(uselocale(nullptr) != LC_GLOBAL_LOCALE);
  facts["the C++ locale"] = std::locale().name();
  facts["the C++ terminate handler"] = CodeAt(std::get_terminate());
  facts["the C++ new handler"] = CodeAt(std::get_new_handler());
  facts["getopt's optind"] = Text(optind);
  facts["the buffering of stdout"] = __flbf(stdout) != 0       ? "by line"
                                     : __fbufsize(stdout) == 1 ? "none"
                                                               : "by block";
  for (const auto& [stream, name] : {std::pair(&std::cout, "cout"), {&std::cerr, "cerr"}}) {
    facts[Text("the settings of std::", name)] =
        Text("flags ", Hex(stream->flags()), ", precision ", stream->precision(), ", buffer ",
             stream->rdbuf());
  }
  ObserveGenerators(facts);
}

void ObserveDescriptor(int descriptor, Facts& facts) {
  constexpr std::array kStandard{"standard input", "standard output", "standard error"};
  const std::string name = descriptor < std::ssize(kStandard)
                               ? kStandard[descriptor]
                               : Text("the application's descriptor ", descriptor);
  struct stat file{};
  if (fstat(descriptor, &file) != 0) {
    facts[name] = "closed";
    return;
  }
  facts[name] = Text("inode ", file.st_ino, ", flags ", Hex(fcntl(descriptor, F_GETFL)),
                     fcntl(descriptor, F_GETFD) == FD_CLOEXEC ? ", close-on-exec" : "");
  if (!S_ISREG(file.st_mode) || descriptor == STDERR_FILENO) return;
  std::string contents(200, '\0');
  contents.resize(std::max<ssize_t>(pread(descriptor, contents.data(), contents.size(), 0), 0));
  facts[name] += Text(", at offset ", lseek(descriptor, 0, SEEK_CUR), ", holding '", contents, "'");
}

}  // namespace

Facts ObserveInherited(int aspects) {
  Facts facts;
  if ((aspects & kFloatControl) != 0) {
    for (const auto& [name, value] : ThreadState().FloatControl()) {
      facts["the thread's floating-point " + name] = value;
    }
  }
  if ((aspects & kKernelSettings) != 0) ObserveScheduling(facts);
  return facts;
}

Facts Observe(int aspects, std::span<const int> descriptors) {
  Facts facts = ObserveInherited(aspects);
  if ((aspects & kSignals) != 0) ObserveSignals(facts);
  if ((aspects & kKernelSettings) != 0) {
    ObserveLimits(facts);
    ObserveAttributes(facts);
  }
  if ((aspects & kLibrarySettings) != 0) ObserveLibraries(facts);
  if ((aspects & kDescriptors) != 0) {
    std::fflush(stdout);
    for (const int descriptor : descriptors) ObserveDescriptor(descriptor, facts);
  }
  return facts;
}

std::string Changes(const Facts& before, const Facts& after) {
  constexpr int kMostLines = 8;
  if (before == after) return "";
  const auto shown = [](const Facts& facts, const std::string& name) {
    return facts.contains(name) ? "\"" + facts.at(name) + "\"" : "none";
  };
  Facts all = before;
  all.insert(after.begin(), after.end());
  std::string lines;
  int count = 0;
  for (const auto& [name, value] : all) {
    if (shown(before, name) == shown(after, name) || ++count > kMostLines) continue;
    lines += Text("\n  ", name, " changed from ", shown(before, name), " to ", shown(after, name));
  }
  return count > kMostLines ? Text(lines, "\n  and ", count - kMostLines, " more") : lines;
}

Facts ReadStatus() {
  Facts status;
  std::ifstream file("/proc/thread-self/status");
  for (std::string name, value; std::getline(file, name, ':') && std::getline(file, value);) {
    status[name] = value.erase(0, value.find_first_not_of("\t "));
  }
  return status;
}

std::string TargetOf(int descriptor) { return LinkTarget(Text("/proc/self/fd/", descriptor)); }

void* OwnPage() {
  static void* const page = MapPage();
  return page;
}

}  // namespace plait::conformance
