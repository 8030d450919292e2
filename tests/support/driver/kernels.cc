// Modules, launches and tensor maps. A kernel's limits are read from its real cubin, and its body
// is the emulator's translation of the source that the cubin was compiled from.
#include <dlfcn.h>
#include <elf.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <map>
#include <memory>
#include <set>
#include <string_view>

#include "../emulator/machine.h"
#include "driver.h"

namespace stand_in {

constexpr unsigned kDefaultSharedBytes = 48 * 1024, kReservedSharedBytes = 1024, kPortableCluster = 8;

struct Function { emulator::Kernel* kernel; unsigned registers, static_bytes, most_dynamic_bytes; };
struct Module { void* library; std::string image; std::map<std::string, std::shared_ptr<Function>> functions; };
static std::set<Module*> modules;
static std::map<CUfunction, std::weak_ptr<Function>> functions;

struct Cubin {
  const char* image;
  const Elf64_Ehdr& header = *(const Elf64_Ehdr*)image;
  const Elf64_Shdr* sections = (const Elf64_Shdr*)(image + header.e_shoff);

  size_t bytes() const {
    return std::max(header.e_shoff + header.e_shnum * header.e_shentsize, header.e_phoff + header.e_phnum * header.e_phentsize);
  }
  // CUDA 13 writes version 8 of the format, and earlier compilers mostly 7.
  bool is_new() const { return header.e_ident[EI_ABIVERSION] >= 8; }
  int capability() const { return header.e_flags >> 8 * is_new() & 0xff; }

  Elf64_Shdr section(const std::string& name) const {
    for (unsigned i = 0; i < header.e_shnum; ++i)
      if (name == image + sections[header.e_shstrndx].sh_offset + sections[i].sh_name) return sections[i];
    return {};
  }

  // Each record has a format, an attribute and two bytes: its value, or in format 4 the length of one.
  template <class Visit> void each_record(const std::string& name, Visit visit) const {
    const Elf64_Shdr where = section(name);
    for (auto at = (const uint8_t*)image + where.sh_offset, end = at + where.sh_size; at < end;) {
      visit(at[1], at + (at[0] == 4 ? 4 : 2));
      at += 4 + (at[0] == 4) * *(const uint16_t*)(at + 2);
    }
  }

  bool is_arch_specific() const {
    bool found = !is_new() && header.e_flags & 0x800;
    each_record(".nv.compat", [&](int attribute, const uint8_t* value) { found |= attribute == 9 && *value; });
    return found;
  }

  unsigned registers(const std::string& kernel) const {
    unsigned found = 0;
    each_record(".nv.info", [&, symbol = section(".text." + kernel).sh_info & 0xffffff](int attribute, const uint8_t* value) {
      if (attribute == 0x2f && ((const uint32_t*)value)[0] == symbol) found = ((const uint32_t*)value)[1];
    });
    return found;
  }

  // From sm_90 on, the section starts with the bytes that the driver keeps for itself.
  unsigned static_bytes(const std::string& kernel) const {
    const unsigned all = section(".nv.shared." + kernel).sh_size;
    return all - std::min(all, capability() >= 90 ? kReservedSharedBytes : 0);
  }
};

static bool is_cubin(const char* image) { return !strncmp(image, ELFMAG, SELFMAG); }

// With STAND_IN_TAKES_SOURCE the image may be CUDA source, which saves a test the compiler's time.
static std::string checked_image(const char* image) {
  require(image, CUDA_ERROR_INVALID_VALUE);
  if (!is_cubin(image) && getenv("STAND_IN_TAKES_SOURCE")) return image;
  require(is_cubin(image), CUDA_ERROR_INVALID_IMAGE);
  const Cubin cubin{image};
  require(cubin.header.e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE);
  require(!cubin.is_new() || driver_version() >= 13000, CUDA_ERROR_INVALID_IMAGE);
  const int built = cubin.capability(), here = capability();
  require(built == here || (built / 10 == here / 10 && built < here && !cubin.is_arch_specific()), CUDA_ERROR_NO_BINARY_FOR_GPU);
  return std::string(image, cubin.bytes());
}

static void* translated(const std::string& image) {
  const std::string path = getenv("STAND_IN_FOLDER") + ("/" + std::to_string(std::hash<std::string>()(image)));
  if (access((path + ".so").c_str(), R_OK)) {
    const std::string own = path + "." + std::to_string(getpid());
    std::ofstream(own, std::ios::binary) << image;
    require(!system((getenv("STAND_IN_TRANSLATOR") + (" '" + own + "'")).c_str()), CUDA_ERROR_INVALID_IMAGE);
  }
  void* library = dlopen((path + ".so").c_str(), RTLD_NOW);
  if (!library) fputs(dlerror(), stderr);
  require(library, CUDA_ERROR_INVALID_IMAGE);
  return library;
}

static Module& module_of(CUmodule handle) {
  require(modules.count((Module*)handle), CUDA_ERROR_INVALID_HANDLE);
  return *(Module*)handle;
}

static std::shared_ptr<Function> function_of(CUfunction handle) {
  const auto function = functions[handle].lock();
  require((bool)function, CUDA_ERROR_INVALID_HANDLE);
  return function;
}

static unsigned cluster_of(const CUlaunchConfig& config, const emulator::Kernel& kernel) {
  unsigned blocks = kernel.cluster;
  for (const CUlaunchAttribute* each = config.attrs; each < config.attrs + config.numAttrs; ++each) {
    require(each->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, CUDA_ERROR_NOT_SUPPORTED);
    const auto& asked = each->value.clusterDim;
    require(asked.y == 1 && asked.z == 1, CUDA_ERROR_NOT_SUPPORTED);
    require(kernel.cluster == 1 || asked.x == kernel.cluster, CUDA_ERROR_INVALID_CLUSTER_SIZE);
    blocks = asked.x;
  }
  require(blocks == 1 || capability() >= 90, CUDA_ERROR_INVALID_CLUSTER_SIZE);
  require(blocks && blocks <= kPortableCluster && config.gridDimX % blocks == 0, CUDA_ERROR_INVALID_CLUSTER_SIZE);
  return blocks;
}

static void check_sizes(const CUlaunchConfig& config, const Function& function) {
  const auto within = [](uint64_t size, uint64_t most) { require(size && size <= most, CUDA_ERROR_INVALID_VALUE); };
  const uint64_t threads = uint64_t(config.blockDimX) * config.blockDimY * config.blockDimZ;
  within(config.gridDimX, (1u << 31) - 1), within(config.gridDimY, 65535), within(config.gridDimZ, 65535);
  within(config.blockDimZ, 64), within(threads, std::min(1024u, function.kernel->max_threads));
  require(config.sharedMemBytes <= function.most_dynamic_bytes, CUDA_ERROR_INVALID_VALUE);
  // Registers go to warps in lots of 256, from four files of 16,384.
  const unsigned warps = (threads + 31) / 32, each = (function.registers + 7) / 8 * 256;
  require((warps + 3) / 4 * each <= 16384, CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
}

struct alignas(64) Value { char bytes[sizeof(CUtensorMap)]; };

// The driver takes any address, and a kernel faults only if it reads there. For an empty array, a model
// passes the end of an allocation, or a constant within its own library.
static bool stands_for_nothing(const char* array) {
  Dl_info library;
  return !allocated(array, 1) && (allocated(array - 1, 1) || dladdr(array, &library));
}

static void run(emulator::Kernel& kernel, const emulator::Shape& shape, std::vector<Value>& values) {
  std::vector<void*> arguments;
  std::set<const char*> arrays;
  for (size_t i = 0; i < values.size(); ++i) {
    arguments.push_back(&values[i]);
    const auto [bytes, is_pointer] = kernel.parameters[i];
    const char*& array = *(const char**)&values[i];  // a map starts with its array
    if (is_pointer && array && stands_for_nothing(array)) array = nullptr;
    if (is_pointer || bytes == sizeof(CUtensorMap)) arrays.insert(array);
  }
  bool warm = false;
  for (const char* array : arrays) {
    if (array && !allocated(array, 1)) return spoil_context("a kernel is given memory that is not the device's");
    warm |= array && touch(array);
  }
  count(warm ? "warm kernels" : "cold kernels");
  if (const std::string fault = emulator::launch(kernel, shape, arguments.data()); !fault.empty()) spoil_context(fault);
}

static unsigned item_bytes_of(CUtensorMapDataType type) {
  constexpr unsigned kBytes[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  require((unsigned)type < std::size(kBytes), CUDA_ERROR_INVALID_VALUE);
  return kBytes[type];
}

}  // namespace stand_in

using namespace stand_in;

CUresult cuModuleLoadData(CUmodule* handle, const void* image) { API(context, {
  unsafe_during_capture();
  const std::string checked = checked_image((const char*)image);
  *handle = (CUmodule)*modules.insert(new Module{translated(checked), checked}).first;
}); }

CUresult cuModuleUnload(CUmodule handle) { API(context, {
  unsafe_during_capture();
  Module& module = module_of(handle);
  synchronise_device();
  dlclose(module.library);
  modules.erase(&module);
  delete &module;
}); }

CUresult cuModuleGetFunction(CUfunction* handle, CUmodule from, const char* name) { API(context, {
  static uintptr_t last;
  Module& module = module_of(from);
  auto* kernel = (emulator::Kernel*)dlsym(module.library, (std::string("emulated_") + name).c_str());
  require(kernel, CUDA_ERROR_NOT_FOUND);
  auto& function = module.functions[name];
  if (!function) {
    function = std::make_shared<Function>(Function{kernel});
    if (const char* image = module.image.data(); is_cubin(image))
      function->registers = Cubin{image}.registers(name), function->static_bytes = Cubin{image}.static_bytes(name);
    function->most_dynamic_bytes = kDefaultSharedBytes - function->static_bytes;
  }
  functions[*handle = (CUfunction)(last += 16)] = function;
}); }

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute which, int bytes) { API(context, {
  const auto function = function_of(handle);
  require(which == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, CUDA_ERROR_INVALID_VALUE);
  require(bytes >= 0 && bytes + function->static_bytes <= most_shared_bytes(), CUDA_ERROR_INVALID_VALUE);
  function->most_dynamic_bytes = bytes;
}); }

// The arguments are copied now. A fault within the kernel shows only to whoever waits for it.
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction handle, void** arguments, void** extra) { API(context, {
  const auto function = function_of(handle);
  const auto& parameters = function->kernel->parameters;
  require(!extra && (arguments || !parameters.size()), CUDA_ERROR_INVALID_VALUE);
  check_sizes(*config, *function);
  const emulator::Shape shape = {{config->gridDimX, config->gridDimY, config->gridDimZ},
                                 {config->blockDimX, config->blockDimY, config->blockDimZ},
                                 config->sharedMemBytes, cluster_of(*config, *function->kernel)};
  std::vector<Value> values(parameters.size());
  for (size_t i = 0; i < values.size(); ++i) memcpy(&values[i], arguments[i], parameters[i].bytes);
  enqueue_kernel(config->hStream, 1, [=, loaded = std::weak_ptr(function)]() mutable {
    if (unlink("poison-the-next-launch") == 0) return spoil_context("a planted illegal address");
    if (unlink("hang-the-next-launch") == 0) pause();
    if (loaded.expired()) return spoil_context("a graph launches a kernel whose module was unloaded");
    run(*loaded.lock()->kernel, shape, values);
  });
}); }

CUresult cuTensorMapEncodeTiled(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* base, const cuuint64_t* sizes,
                                const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) { API(context, {
  const auto rule = [](bool holds) { require(holds, CUDA_ERROR_INVALID_VALUE); };
  require(capability() >= 90, CUDA_ERROR_NOT_SUPPORTED);
  const unsigned item_bytes = item_bytes_of(type);
  rule((uintptr_t)map % 64 == 0 && base && (uintptr_t)base % 16 == 0 && rank >= 1 && rank <= 5);
  for (unsigned axis = 0; axis < rank; ++axis) rule(sizes[axis] - 1 < 1ull << 32 && box[axis] - 1 < 256 && steps[axis] - 1 < 8);
  for (unsigned axis = 0; axis + 1 < rank; ++axis)
    rule(strides[axis] % 16 == 0 && strides[axis] < 1ull << 40 && strides[axis] >= sizes[axis] * (axis ? strides[axis - 1] : item_bytes));
  rule(interleave <= CU_TENSOR_MAP_INTERLEAVE_32B && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B_ATOM_64B);
  rule(promotion <= CU_TENSOR_MAP_L2_PROMOTION_L2_256B && (!fill || (fill == 1 && type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16)));
  const unsigned row_bytes = box[0] * item_bytes;
  rule(interleave || (row_bytes % 16 == 0 && (!swizzle || row_bytes <= 16u << std::min<int>(swizzle, 3))));

  // The rest is valid, but the emulator has a model of only one kind of map.
  const bool modelled = rank == 3 && !interleave && swizzle == CU_TENSOR_MAP_SWIZZLE_128B && !fill && row_bytes == 128 && box[2] == 1;
  require(modelled && std::count(steps, steps + 3, 1) == 3, CUDA_ERROR_NOT_SUPPORTED);
  *(emulator::TensorMap*)map = {(char*)base, item_bytes, {box[0], box[1], box[2]}, {sizes[0], sizes[1], sizes[2]}, {strides[0], strides[1]}};
}); }
