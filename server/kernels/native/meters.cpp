#include "meters.h"

#include <dlfcn.h>
#include <link.h>
#include <netinet/in.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <new>
#include <string>
#include <unordered_map>

namespace coldrow {
namespace {

struct Library {
  const char* wanted;  // Part of its file's name.
  std::string path;
  uintptr_t base = 0, read_only_from = 0, read_only_to = 0;
  const ElfW(Dyn)* dynamic = nullptr;
};

Library find_library(const char* name) {
  Library library{name};
  dl_iterate_phdr([](dl_phdr_info* info, size_t, void* data) {
    Library& found = *static_cast<Library*>(data);
    if (!std::strstr(info->dlpi_name, found.wanted)) return 0;
    found.path = info->dlpi_name;
    found.base = info->dlpi_addr;
    for (const ElfW(Phdr)* header = info->dlpi_phdr; header < info->dlpi_phdr + info->dlpi_phnum; ++header) {
      const uintptr_t start = found.base + header->p_vaddr;
      if (header->p_type == PT_DYNAMIC) found.dynamic = reinterpret_cast<const ElfW(Dyn)*>(start);
      if (header->p_type == PT_GNU_RELRO) found.read_only_from = start, found.read_only_to = start + header->p_memsz;
    }
    return 1;
  }, &library);
  return library;
}

// The place where the library keeps the address of a function that it calls, or null.
void** import_of(const Library& library, const char* symbol) {
  uintptr_t values[DT_NUM] = {};
  for (const ElfW(Dyn)* entry = library.dynamic; entry && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag >= 0 && entry->d_tag < DT_NUM) values[entry->d_tag] = entry->d_un.d_val;
  }
  if (values[DT_PLTREL] != DT_RELA) return nullptr;
  // glibc has made these absolute, and other loaders have not.
  const auto address = [&](int tag) { return values[tag] + (values[tag] < library.base ? library.base : 0); };
  const auto* symbols = reinterpret_cast<const ElfW(Sym)*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  const auto* imports = reinterpret_cast<const ElfW(Rela)*>(address(DT_JMPREL));
  for (size_t index = 0; index < values[DT_PLTRELSZ] / sizeof *imports; ++index) {
    if (!std::strcmp(names + symbols[ELF64_R_SYM(imports[index].r_info)].st_name, symbol))
      return reinterpret_cast<void**>(library.base + imports[index].r_offset);
  }
  return nullptr;
}

// `original` is set first, as other threads may call the meter at once.
template <class Function>
bool redirect(const Library& library, const char* symbol, Function* meter, Function*& original) {
  void** const entry = import_of(library, symbol);
  void* const handle = entry ? dlopen(library.path.c_str(), RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  if (!handle) return false;
  void* const preloaded = dlsym(RTLD_DEFAULT, symbol);  // The loader looks there first.
  original = reinterpret_cast<Function*>(preloaded ? preloaded : dlsym(handle, symbol));

  const uintptr_t page_bytes = sysconf(_SC_PAGESIZE), place = reinterpret_cast<uintptr_t>(entry);
  void* const page = reinterpret_cast<void*>(place & -page_bytes);
  const bool is_read_only = library.read_only_from <= place && place < (library.read_only_to & -page_bytes);
  if (!original || (is_read_only && mprotect(page, page_bytes, PROT_READ | PROT_WRITE))) return false;
  __atomic_store_n(entry, reinterpret_cast<void*>(meter), __ATOMIC_RELEASE);
  if (is_read_only) mprotect(page, page_bytes, PROT_READ);
  return true;
}

// A graph has too few tensors for smaller ones to matter.
constexpr size_t kLeastCountedBytes = 32 << 10;

struct TensorLimit {
  size_t limit_bytes, held_bytes = 0, wanted_bytes = 0;
  std::unordered_map<void*, size_t> held;
};

thread_local TensorLimit* tensor_limit = nullptr;
void* (*torch_allocate)(size_t);
void (*torch_free)(void*);
// ONNX Runtime takes its tensors from the aligned forms of `new` and `delete`.
void* (*onnx_new)(size_t, size_t);
void (*onnx_delete)(void*, size_t);

template <class Allocate>
void* within_limit(size_t bytes, Allocate allocate) {
  TensorLimit* const limit = tensor_limit;
  if (!limit || bytes < kLeastCountedBytes) return allocate(bytes);
  try {
    if (bytes > limit->limit_bytes - limit->held_bytes) throw std::bad_alloc();
    void* const data = allocate(bytes);
    limit->held[data] = bytes;
    limit->held_bytes += bytes;
    return data;
  } catch (...) {
    limit->wanted_bytes = limit->held_bytes + bytes;
    throw;
  }
}

void uncount(void* data) {
  if (TensorLimit* const limit = tensor_limit) {
    if (const auto found = limit->held.find(data); found != limit->held.end()) {
      limit->held_bytes -= found->second;
      limit->held.erase(found);
    }
  }
}

void* allocate_tensor(size_t bytes) { return within_limit(bytes, torch_allocate); }

void free_tensor(void* data) {
  uncount(data);
  torch_free(data);
}

void* allocate_onnx_tensor(size_t bytes, size_t alignment) {
  return within_limit(bytes, [=](size_t) { return onnx_new(bytes, alignment); });
}

void free_onnx_tensor(void* data, size_t alignment) {
  uncount(data);
  onnx_delete(data, alignment);
}

uint32_t received[kPorts];
std::atomic<int64_t> allowed_bytes{INT64_MAX};
ssize_t (*system_receive)(int, msghdr*, int);

ssize_t receive(int fd, msghdr* message, int flags) {
  for (int waited_ms = 0; waited_ms < 100 && allowed_bytes < 0; ++waited_ms) usleep(1000);
  const ssize_t bytes = system_receive(fd, message, flags);
  if (bytes <= 0) return bytes;
  allowed_bytes -= bytes;
  sockaddr_in6 peer{};  // The port has the same place in an IPv4 address.
  socklen_t size = sizeof peer;
  if (!getpeername(fd, reinterpret_cast<sockaddr*>(&peer), &size))
    __atomic_fetch_add(&received[ntohs(peer.sin6_port)], bytes, __ATOMIC_RELAXED);
  return bytes;
}

}  // namespace

bool meter_tensors() {
  const Library c10 = find_library("/libc10.so"), onnx = find_library("/onnxruntime_pybind11_state");
  return redirect(c10, "_ZN3c108free_cpuEPv", free_tensor, torch_free) &&
         redirect(c10, "_ZN3c109alloc_cpuEm", allocate_tensor, torch_allocate) &&
         redirect(onnx, "_ZdlPvSt11align_val_t", free_onnx_tensor, onnx_delete) &&
         redirect(onnx, "_ZnwmSt11align_val_t", allocate_onnx_tensor, onnx_new);
}

void limit_tensors(size_t bytes) {
  delete tensor_limit;
  tensor_limit = new TensorLimit{bytes};
}

size_t unlimit_tensors() {
  const size_t wanted_bytes = tensor_limit ? tensor_limit->wanted_bytes : 0;
  delete tensor_limit;
  tensor_limit = nullptr;
  return wanted_bytes;
}

TensorMemory metered_memory(size_t bytes) {
  constexpr std::align_val_t kLine{64};
  return {within_limit(bytes, [](size_t size) { return operator new(size, kLine); }), [](void* data) {
            uncount(data);
            operator delete(data, kLine);
          }};
}

bool meter_received() { return redirect(find_library("/cygrpc."), "recvmsg", receive, system_receive); }

const uint32_t* received_by_port() { return received; }

void allow_received(int64_t bytes) { allowed_bytes = bytes; }

}  // namespace coldrow
